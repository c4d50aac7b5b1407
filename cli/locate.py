"""`ultrastyle host`: prints the directory of the ComfyUI that the other commands run."""

from argparse import Namespace

from ..comfyui.headless.download import find_comfyui


def run_locate(_options: Namespace) -> None:
    print(find_comfyui())
