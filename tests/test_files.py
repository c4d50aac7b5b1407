import pytest
from ultrastyle.files import write_atomically


def test_a_failed_write_preserves_the_file_and_leaves_no_temporary_file(tmp_path):
    path = tmp_path / "file"
    write_atomically(path, b"old")
    with pytest.raises(TypeError):
        write_atomically(path, "not bytes")
    assert [(item, item.read_bytes()) for item in tmp_path.iterdir()] == [(path, b"old")]
