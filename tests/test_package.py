import subprocess
import sys

import pytest
import ultrastyle
from ultrastyle.errors import UltraStyleError


def test_the_package_and_the_parser_import_no_large_library():
    code = "import sys, ultrastyle.cli.main; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-I", "-c", code], text=True).split()
    assert "ultrastyle.cli.parser" in modules
    assert not {"torch", "peft", "kornia", "numpy"} & set(modules)


def test_an_old_comfyui_is_rejected_with_the_required_version(monkeypatch):
    monkeypatch.setattr("comfyui_version.__version__", "0.3.60")
    with pytest.raises(UltraStyleError, match=r"ComfyUI 0\.3\.75 or newer; this is 0\.3\.60"):
        ultrastyle.comfy_entrypoint()
