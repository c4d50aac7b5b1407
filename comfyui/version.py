"""ComfyUI's version, checked before any API is imported that an older release lacks."""

from packaging.version import Version

from ..errors import UltraStyleError

MINIMUM_VERSION = "0.3.75"


def get_comfyui_version() -> Version:
    """Return 0 for a release that predates the `comfyui_version` module."""
    try:
        from comfyui_version import __version__
    except ImportError:
        return Version("0")
    return Version(__version__)


def validate_comfyui_version() -> None:
    if (version := get_comfyui_version()) < Version(MINIMUM_VERSION):
        raise UltraStyleError(
            f"UltraStyle requires ComfyUI {MINIMUM_VERSION} or newer; this is {version}. "
            "Update ComfyUI."
        )
