import importlib.metadata

import pytest
from ultrastyle.dependencies import require_package
from ultrastyle.errors import UltraStyleError


@pytest.mark.parametrize("installed_version", [None, "0.1"])
@pytest.mark.parametrize("package", ["peft", "kornia"])
def test_a_missing_or_old_package_is_reported_with_its_install_command(
    lora_directory, train, monkeypatch, package, installed_version
):
    def get_version(name):
        if name != package:
            return "99"
        return installed_version or importlib.metadata.version(f"{name}-missing")

    monkeypatch.setattr("ultrastyle.dependencies.version", get_version)
    require_package.cache_clear()
    with pytest.raises(UltraStyleError, match=f"requires {package}.*pip install.*{package}"):
        train(content_image=None)
