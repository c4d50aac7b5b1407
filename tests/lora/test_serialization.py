import json
from pathlib import Path

import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from ultrastyle.errors import UltraStyleError
from ultrastyle.lora.cache_key import CacheKey, describe_cache_miss
from ultrastyle.lora.serialization import AdapterMetadata, load_adapter, serialize_adapter
from ultrastyle.lora.signature import PatchMagnitudes
from ultrastyle.lora.sketch import ImageSketch
from ultrastyle.tests.fuzzing import UNEXPECTED_VALUES, collect_accepted, mutate_json

FORMAT_1 = Path(__file__).parents[1] / "fixtures/adapter-format-1.safetensors"
WITH_PALETTE = FORMAT_1.with_stem("adapter-format-1-palette")
WITH_CHECKSUM = FORMAT_1.with_stem("adapter-format-1-checksum")
FORMAT_2 = FORMAT_1.with_stem("adapter-format-2")
UNEXPECTED_TENSORS = [
    *(torch.ones(shape) for shape in [(), (0,), (0, 2), (2, 0), (3,), (1, 2, 3)]),
    *(torch.ones(1, 2).to(dtype) for dtype in (torch.bool, torch.int64, torch.float8_e4m3fn)),
    torch.full((1, 2), torch.nan),
]


def read_raw_header(path):
    with safe_open(path, "pt") as file:
        return file.metadata()


def test_format_1_loads():
    adapter = load_adapter(FORMAT_1)
    hash_inputs = {"recipe_version": 1, "settings": {"rank": 1}}
    trigger = "An image in the style of [v]"
    assert adapter.metadata == AdapterMetadata("sse", trigger, "0" * 64, hash_inputs)
    [(key, (down, up, alpha))] = adapter.layers.items()
    assert key == "lora_unet_input_blocks_4_1_transformer_blocks_0_attn1_to_q"
    assert (down.tolist(), up.tolist(), alpha) == ([[0.5, -1]], [[2], [0.25]], 1)
    assert adapter.palette is None


def test_a_format_1_palette_is_converted_to_srgb_and_clamped():
    """The file stores the latent colors (0, 0.5, −1, 2) and (1, 0.25, 0, −2)."""
    expected = torch.tensor([[0, 0.1215, 0.208], [1, 1, 1]])
    torch.testing.assert_close(load_adapter(WITH_PALETTE).palette, expected)


def test_format_2_loads():
    adapter = load_adapter(FORMAT_2)
    assert read_raw_header(FORMAT_2)["ultrastyle_format"] == "2"
    assert adapter.metadata.hash_inputs == {"recipe_version": 3, "settings": {"rank": 1}}
    [(down, up, alpha)] = adapter.layers.values()
    assert (down.tolist(), up.tolist(), alpha) == ([[0.5, -1]], [[2], [0.25]], 1)
    assert adapter.palette.tolist() == [[0, 0, 0], [0.75, 0.5, 0.125], [1, 1, 1]]


@pytest.mark.parametrize(
    "path", [FORMAT_1, WITH_PALETTE, WITH_CHECKSUM, FORMAT_2], ids=lambda path: path.stem
)
def test_serialization_writes_format_2(tmp_path, path):
    adapter, saved_path = load_adapter(path), tmp_path / "saved"
    saved_path.write_bytes(serialize_adapter(adapter.layers, adapter.metadata, adapter.palette))
    expected, actual = read_raw_header(path), read_raw_header(saved_path)
    if path != FORMAT_2:
        expected["ultrastyle_format"] = "2"
        expected.pop("ultrastyle_palette", None)
    # The file has three decimals.
    torch.testing.assert_close(load_adapter(saved_path).palette, adapter.palette, atol=1e-3, rtol=0)
    # The other keys are for other programs.
    keys = [key for key in expected if key.startswith("ultrastyle")]
    assert [actual[key] for key in keys] == [expected[key] for key in keys]
    torch.testing.assert_close(load_file(saved_path), load_file(path), atol=0, rtol=0)


def test_edited_metadata_keeps_the_checksum_valid(tmp_path):
    header = read_raw_header(WITH_CHECKSUM) | {"modelspec.title": "Ink", "ss_comment": "x" * 999}
    save_file(load_file(WITH_CHECKSUM), tmp_path / "edited", header)
    assert load_adapter(tmp_path / "edited").metadata == load_adapter(WITH_CHECKSUM).metadata


def test_a_missing_tensor_fails_the_checksum(tmp_path):
    tensors = load_file(WITH_CHECKSUM)
    del tensors[min(tensors)]
    save_file(tensors, tmp_path / "edited", read_raw_header(WITH_CHECKSUM))
    with pytest.raises(UltraStyleError, match="edited is corrupt: its tensors do not match"):
        load_adapter(tmp_path / "edited")


def test_a_malformed_sketch_or_magnitude_is_a_mismatch():
    metadata, sketch = load_adapter(WITH_CHECKSUM).metadata, ImageSketch(torch.ones(1, 8, 8, 3))
    requested = metadata._replace(hash_inputs=metadata.hash_inputs | {"pictures": ["other"]})
    key = CacheKey(requested, {"model": PatchMagnitudes([1])}, {"pictures": lambda: [sketch]})
    valid = key.build_stored_metadata().signatures
    assert key.matches_metadata(metadata._replace(signatures=valid))
    mutations = [{"pictures": [item]} for item in mutate_json(sketch.to_json())]
    # None denotes a missing signature.
    mutations += [{name: item} for name in valid for item in UNEXPECTED_VALUES if item is not None]
    for mutation in mutations:
        assert not key.matches_metadata(metadata._replace(signatures=valid | mutation)), mutation


@pytest.mark.parametrize(
    ("path", "palette"),
    [
        *((FORMAT_1, text) for text in ["[[0, 0, 0]]", "[[NaN, 0, 0, 0]]"]),
        *((FORMAT_2, text) for text in ["[[0, 0, 0, 0]]", "[[NaN, 0, 0]]"]),
        *((FORMAT_2, text) for text in ["[]", "[[1, 2]]", '"red"', "[[", "null"]),
    ],
)
def test_an_invalid_palette_is_rejected(tmp_path, path, palette):
    header = read_raw_header(path) | {"ultrastyle_palette": palette}
    save_file(load_file(path), tmp_path / "invalid", header)
    with pytest.raises(UltraStyleError, match="invalid is truncated, corrupt"):
        load_adapter(tmp_path / "invalid")


@pytest.mark.parametrize("length", [0, 5, 100, -1])
def test_a_truncated_file_is_rejected(tmp_path, length):
    path = tmp_path / "short.safetensors"
    path.write_bytes(FORMAT_1.read_bytes()[:length])
    with pytest.raises(UltraStyleError, match=r"short\.safetensors is truncated"):
        load_adapter(path)


def test_a_newer_format_is_rejected(tmp_path):
    save_file(load_file(FORMAT_1), tmp_path / "new", {"ultrastyle_format": "3"})
    with pytest.raises(UltraStyleError, match=r"format 3.*Update the pack"):
        load_adapter(tmp_path / "new")


@pytest.mark.parametrize(("path", "channel_count"), [(WITH_PALETTE, 4), (FORMAT_2, 3)])
def test_every_accepted_mutation_is_usable(tmp_path, path, channel_count):
    def save_and_load(contents):
        save_file(contents[0], tmp_path / "mutated", contents[1])
        return load_adapter(tmp_path / "mutated")

    tensors, header = load_file(path), read_raw_header(path)
    peft_config = {"lora_alpha": 1, "alpha_pattern": {"to_q": 2}, "use_rslora": True}
    mutations = {
        "ultrastyle": [*mutate_json(json.loads(header["ultrastyle"])), *UNEXPECTED_VALUES],
        "ultrastyle_palette": [
            *UNEXPECTED_VALUES,
            *([[value] * channel_count] for value in UNEXPECTED_VALUES),
        ],
        "ultrastyle_format": UNEXPECTED_VALUES,
        "ultrastyle_signature": UNEXPECTED_VALUES,
        "lora_adapter_metadata": [*mutate_json(peft_config), *UNEXPECTED_VALUES],
    }
    files = [
        (tensors, header | {key: text})
        for key, values in mutations.items()
        for text in [*map(json.dumps, values), "[" * 10**5]
    ]
    files += [(tensors | {key: item}, header) for key in tensors for item in UNEXPECTED_TENSORS]
    adapters, original = collect_accepted(save_and_load, files), load_adapter(path).metadata
    key = CacheKey(original, {}, {})
    assert 20 < len(adapters) < len(files)
    for adapter in adapters:
        assert all(lora.down.float().isfinite().all() for lora in adapter.layers.values())
        assert adapter.palette.shape[1:] == (3,)
        assert 0 <= adapter.palette.min() <= adapter.palette.max() <= 1
        assert len(adapter.metadata.trigger) <= 1000
        assert len(describe_cache_miss(key, [("mutated", adapter.metadata)]) or "") < 1000
