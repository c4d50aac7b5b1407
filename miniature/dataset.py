"""The pretraining data: the images of `images.csv`, from the Debian packages that contain them."""

import csv
import random
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from PIL import Image, ImageOps
from torch import Tensor

from ..ops.image import pil_to_tensor
from .networks import build_clip, load_vae

DEBIAN_PACKAGES = ("gcompris-qt-data", "lomiri-wallpapers-16.04")
QT_RESOURCE_PREFIX = ":/gcompris/src/activities/"
BATCH_SIZE = 16
CROP_SIDE = 32
SHORT_SIDES = (288, 448)
# Artworks are a twelfth of the images and the only source of brush texture.
ARTWORK_WEIGHT = 3
RANDOM_WORDS = ["the", "in", "style", "of", "red", "old", "image", "[c]", "[v]", "sks", "light"]


def read_manifest() -> list[dict[str, str]]:
    with Path(__file__).with_name("images.csv").open(encoding="utf-8") as file:
        return list(csv.DictReader(file))


def download_images(output_directory: Path) -> None:
    """Requires Debian 12's apt, and PySide6 to read GCompris's Qt resource files."""
    from PySide6.QtCore import QResource

    with tempfile.TemporaryDirectory() as temp_directory:
        subprocess.run(["apt-get", "download", *DEBIAN_PACKAGES], cwd=temp_directory, check=True)
        for package in list(Path(temp_directory).glob("*.deb")):
            subprocess.run(["dpkg-deb", "--extract", package, temp_directory], check=True)
        data_directory = Path(temp_directory, "usr/share")
        for path in data_directory.glob("gcompris-qt/rcc/*.rcc"):
            QResource.registerResource(str(path))
        for name in (row["file"] for row in read_manifest()):
            if name.startswith("gcompris/"):
                resource = QResource(QT_RESOURCE_PREFIX + name.removeprefix("gcompris/"))
                data = bytes(resource.uncompressedData().data())
            else:
                data = (data_directory / name).read_bytes()
            (output_directory / name).parent.mkdir(parents=True, exist_ok=True)
            (output_directory / name).write_bytes(data)


@torch.no_grad()
def encode_images(image_directory: Path, model: Any) -> dict[str, Tensor]:
    """Encode each image at two sizes. The second is mirrored, since a latent cannot be flipped."""
    vae = load_vae(torch.bfloat16)
    latents = {}
    for index, row in enumerate(read_manifest()):
        image = Image.open(image_directory / row["file"]).convert("RGB")
        for side in SHORT_SIDES:
            latent = vae.encode(pil_to_tensor(ImageOps.cover(image, (side, side))))
            latents[f"{index}/{side}"] = model.process_latent_in(latent)[0].contiguous()
            image = ImageOps.mirror(image)
    return latents


def encode_prompts(clip: Any, caption: str) -> list[tuple[Tensor, Tensor]]:
    """Encode `caption`, the empty prompt and random words, to cover arbitrary prompts."""
    rng = random.Random(0)
    phrases = [" ".join(rng.sample(RANDOM_WORDS, rng.randint(1, 6))) for _ in range(8)]
    prompts = [caption] * 4 + [""] * 6 + phrases + [f"{caption} {text}" for text in phrases[:4]]
    return [clip.encode_from_tokens(clip.tokenize(text), return_pooled=True) for text in prompts]


def iter_batches(latents: dict[str, Tensor], model: Any) -> Iterator[list[Tensor]]:
    """Yield latent crops, text context and ADM conditioning indefinitely."""
    clip, rows = build_clip(), read_manifest()
    prompts = {text: encode_prompts(clip, text) for text in {row["caption"] for row in rows}}
    captions = [rows[int(key.split("/")[0])]["caption"] for key in latents]
    weights = [ARTWORK_WEIGHT if "painting" in caption else 1 for caption in captions]
    population = list(zip(latents.values(), captions, strict=True))

    def sample_crop(latent: Tensor, caption: str) -> tuple[Tensor, ...]:
        top, left = (random.randint(0, side - CROP_SIDE) for side in latent.shape[1:])
        context, pooled = random.choice(prompts[caption])
        # Random sizes and offsets train the UNet to ignore them.
        sizes = {name: 8 * random.randint(16, 128) for name in ("width", "height")}
        offsets = {name: max(8 * random.randint(-16, 24), 0) for name in ("crop_w", "crop_h")}
        adm = model.encode_adm(pooled_output=pooled, **sizes, **offsets)
        return latent[:, top : top + CROP_SIDE, left : left + CROP_SIDE], context[0], adm[0]

    while True:
        samples = [sample_crop(*item) for item in random.choices(population, weights, k=BATCH_SIZE)]
        yield [torch.stack(column) for column in zip(*samples, strict=True)]
