"""Scores a pair's generated images. Existing scores are reused."""

import functools
import hashlib
import json
from dataclasses import dataclass
from pathlib import Path

from torch import Tensor

from ..comfyui.headless.workspace import PACK_DIRECTORY
from ..files import write_atomically
from ..lora.cache_key import hash_image, hash_json
from ..metrics.image import compute_batch_metrics, compute_mean_chroma
from ..metrics.perceptual import PerceptualMetrics
from ..ops.image import get_image_size, resize_images
from ..ops.image_file import load_image_tensor
from .case import EvaluationCase
from .runner import hash_source

# By metric name.
Scores = dict[str, float]
# By method label.
PairScores = dict[str, Scores]


@dataclass(frozen=True)
class PairResult:
    content_name: str
    style_name: str
    image_paths: dict[str, Path]
    """By method label."""
    scores: PairScores
    masked_scores: PairScores

    @property
    def label(self) -> str:
        return f"{self.content_name} and {self.style_name}"


@functools.cache
def hash_metric_source(pack_directory: Path) -> str:
    scoring_source = (pack_directory / "evaluation/scoring.py").read_text(encoding="utf-8")
    return hash_json([hash_source(pack_directory / "metrics", ()), scoring_source])


def crop_to_mask(image: Tensor, mask: Tensor) -> Tensor:
    """Crop `image` to the bounding box of the mask's white region."""
    resized = resize_images(mask[..., None], get_image_size(image))
    y, x = (resized[0, ..., 0] >= resized.max() / 2).nonzero().T
    return image[:, y.min() : y.max() + 1, x.min() : x.max() + 1]


def compute_scores(
    case: EvaluationCase, paths: list[Path], metrics: PerceptualMetrics, mask: Tensor | None
) -> list[Scores]:
    images = [load_image_tensor(path) for path in paths]
    content_image, crop_fraction = case.content_image, 1.0
    if mask is not None:
        uncropped = case.resize_content_image()
        content_image, *images = (crop_to_mask(image, mask) for image in (uncropped, *images))
        # Keeps the style image's texture at the scale of the uncropped result.
        crop_fraction = (content_image.numel() / uncropped.numel()) ** 0.5
    rows = compute_batch_metrics(images, content_image, case.style_image, metrics, crop_fraction)
    return [
        row | {"chroma": compute_mean_chroma(image)}
        for row, image in zip(rows, images, strict=True)
    ]


def load_or_compute_scores(
    case: EvaluationCase,
    image_paths: dict[str, Path],
    metrics: PerceptualMetrics,
    cache_directory: Path,
    mask: Tensor | None = None,
) -> PairScores:
    """Score the whole images, or the bounding box of `mask`."""
    mask_hash = None if mask is None else hash_image(mask)
    metric_key = [hash_metric_source(PACK_DIRECTORY), list(metrics.encoders), mask_hash]

    def get_cache_path(image_path: Path) -> Path:
        # The name identifies `case`. The bytes can differ if another device regenerates the file.
        image_key = [image_path.name, hashlib.sha256(image_path.read_bytes()).hexdigest()]
        return cache_directory / f"{hash_json([metric_key, image_key])[:20]}.json"

    cache_paths = {label: get_cache_path(path) for label, path in image_paths.items()}
    if missing_labels := [label for label, path in cache_paths.items() if not path.exists()]:
        rows = compute_scores(case, [image_paths[label] for label in missing_labels], metrics, mask)
        for label, row in zip(missing_labels, rows, strict=True):
            write_atomically(cache_paths[label], json.dumps(row).encode())
    return {label: json.loads(path.read_bytes()) for label, path in cache_paths.items()}
