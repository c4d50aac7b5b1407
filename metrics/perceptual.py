"""DINO, CLIP, DreamSim and the Gram distance. Each model downloads its weights on first use."""

import logging
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
from PIL.Image import Image
from torch import Tensor

from ..ops.image import tensor_to_pil
from .gram import create_gram_scorer, load_gram_encoder

DINO_MODEL, CLIP_MODEL = "facebook/dinov2-small", "openai/clip-vit-base-patch32"
ImageEncoder = Callable[[Image], Tensor]
Scorer = Callable[[Tensor], dict[str, float]]


def load_transformers_encoder(class_name: str, model_id: str, output_key: str) -> ImageEncoder:
    import transformers

    preprocess = transformers.AutoImageProcessor.from_pretrained(model_id)
    model = getattr(transformers, class_name).from_pretrained(model_id, use_safetensors=True)
    return lambda image: model(**preprocess(image, return_tensors="pt"))[output_key]


def load_dreamsim() -> ImageEncoder:
    from dreamsim import dreamsim

    model, preprocess = dreamsim(device="cpu", cache_dir=str(Path(torch.hub.get_dir(), "dreamsim")))
    return lambda image: model.embed(preprocess(image))


def create_cosine_scorer(
    encode: ImageEncoder,
    content_image: Tensor,
    style_image: Tensor,
    _crop_fraction: float,
    is_distance: bool = False,
) -> Scorer:
    """If `is_distance`, the scores are 1 − cosine similarity."""
    images = {"content": content_image, "style": style_image}
    references = {label: encode(tensor_to_pil(image)) for label, image in images.items()}

    def score_image(image: Tensor) -> dict[str, float]:
        embedding, scores = encode(tensor_to_pil(image)), {}
        for label, reference in references.items():
            cosine = float(torch.cosine_similarity(embedding, reference))
            scores[label] = 1 - cosine if is_distance else cosine
        return scores

    return score_image


class PerceptualMetric(NamedTuple):
    load_encoder: Callable[[], Any]
    create_scorer: Callable[[Any, Tensor, Tensor, float], Scorer] = create_cosine_scorer
    """Takes the encoder, the content image, the style image and the crop fraction."""


# In the order of the Score node's report, so append new metrics.
METRICS = {
    "DINO": PerceptualMetric(
        lambda: load_transformers_encoder("AutoModel", DINO_MODEL, "pooler_output")
    ),
    "CLIP": PerceptualMetric(
        lambda: load_transformers_encoder(
            "CLIPVisionModelWithProjection", CLIP_MODEL, "image_embeds"
        )
    ),
    "DreamSim": PerceptualMetric(load_dreamsim, partial(create_cosine_scorer, is_distance=True)),
    "Gram": PerceptualMetric(load_gram_encoder, create_gram_scorer),
}


class PerceptualMetrics:
    """The metrics whose models could be loaded. They run on the CPU to leave VRAM to SDXL."""

    def __init__(self) -> None:
        self.encoders: dict[str, Any] = {}
        self.unavailable_names: list[str] = []
        for name, metric in METRICS.items():
            try:
                self.encoders[name] = metric.load_encoder()
            except (ImportError, OSError) as error:
                logging.warning("%s is unavailable: %s", name, str(error).partition("\n")[0])
                self.unavailable_names.append(name)

    @torch.no_grad()
    def create_scorer(
        self, content_image: Tensor, style_image: Tensor, crop_fraction: float = 1
    ) -> Scorer:
        scorers = {
            name: METRICS[name].create_scorer(encoder, content_image, style_image, crop_fraction)
            for name, encoder in self.encoders.items()
        }

        @torch.no_grad()
        def score_image(image: Tensor) -> dict[str, float]:
            return {
                f"{name} {label}": value
                for name, scorer in scorers.items()
                for label, value in scorer(image).items()
            }

        return score_image
