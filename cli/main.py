"""The entry point of the `ultrastyle` command."""

import importlib
import sys
from argparse import Namespace
from collections.abc import Callable

from ..comfyui.headless.download import find_comfyui
from ..errors import UltraStyleError
from .parser import build_parser


def import_command(target: str) -> Callable[[Namespace], None]:
    """Import "module:function" on demand: `host` runs before ComfyUI's requirements exist."""
    module_name, function_name = target.split(":")
    return getattr(importlib.import_module(f".{module_name}", __package__), function_name)


def main() -> None:
    # On Windows, redirected output may use an encoding that lacks λ or a filename's characters.
    sys.stdout.reconfigure(errors="replace")  # type: ignore[union-attr]
    options = build_parser().parse_args()
    try:
        import_command(options.target)(options)
    except (UltraStyleError, OSError) as error:
        sys.exit(f"ultrastyle: {error}")
    except ModuleNotFoundError as error:
        sys.exit(
            f"ultrastyle: {error}. Install the command with ComfyUI's Python, or run: "
            f'"{sys.executable}" -m pip install requests -r "{find_comfyui() / "requirements.txt"}"'
        )
    except KeyboardInterrupt:
        sys.exit(130)
