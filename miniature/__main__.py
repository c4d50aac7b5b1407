"""`python -m ultrastyle.miniature DIRECTORY` pretrains the miniature. It resumes if stopped."""

import argparse
import logging
from pathlib import Path

from ..comfyui.headless.workspace import import_workspace

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("directory", type=Path, help="for the images, the checkpoint and the result")
output_directory = parser.parse_args().directory

import_workspace(output_directory / "workspace")
logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s", force=True)

from .pretraining import pretrain_unet  # noqa: E402  It imports ComfyUI.

pretrain_unet(output_directory)
