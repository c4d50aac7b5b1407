"""The evaluated methods. Their labels are `--only` values and part of the image cache key."""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor

from ..comfyui.headless.executor import run_node
from ..comfyui.training.runner import COUPLED
from ..config import SSE, BlendConfig
from ..ops.image import compute_target_size, get_image_size, resize_to_resolution
from .ablations import (
    JOINT,
    PAPER_INPUTS,
    STATIC,
    create_config_ablation,
    create_strategy_ablation,
    run_averaged_coupled_adapters,
    run_paper_preset,
    zero_adapter,
)
from .attention_baselines import apply_adain, run_style_aligned, run_style_id
from .case import EvaluationCase, Method
from .lora_baselines import run_b_lora, run_consis_lora

ModelFactory = Callable[[EvaluationCase], Any]
UPSCALE_FACTOR = 1.5
ASPECT_RATIO_FACTOR = 4 / 3
DEFAULT_LAMBDA = BlendConfig.lambda_value
SWEEP_LAMBDAS = (0.25, 0.5, 0.625, 0.75, 1)

CONTENT_IMAGE, STYLE_IMAGE, RECOLORED, MASKED = "photo", "painting", "recoloured photo", "masked"
STYLE_ONLY, DEFAULT, WITH_SPA = "λ 0", f"λ {DEFAULT_LAMBDA:g} (default)", "with SPA"
INSTANT, WITH_REFERENCE, ZEROED = "instant", "SSE plus reference", "zeroed adapter"
EMPTY_LATENT, STYLE_ID = "SPA, empty latent", "StyleID"
SSE_SWEEP, PAPER_SWEEP = "SSE", "paper blend"
PAPER_MIDPOINT = f"{PAPER_SWEEP}, λ {PAPER_INPUTS['lambda_value']:g}"
PAPER_UNCOUPLED, PAPER_COUPLED = "paper blend, uncoupled", "paper blend, coupled, cosine α"
STRATEGIES = {"coupled, cosine α": COUPLED, "coupled, static α": STATIC, "joint training": JOINT}


def load_sse(case: EvaluationCase) -> Any:
    return case.nodes.load_adapters(case.get_adapters())


def load_sse_and_spa(case: EvaluationCase) -> Any:
    return case.nodes.load_adapters(case.get_adapters(use_spa=True))


def load_zeroed_sse(case: EvaluationCase) -> Any:
    return case.nodes.load_adapters({SSE: zero_adapter(case.get_adapters()[SSE])})


def load_reference(case: EvaluationCase) -> Any:
    return case.nodes.add_reference(case.style_image)


def load_sse_and_reference(case: EvaluationCase) -> Any:
    return case.nodes.add_reference(case.style_image, load_sse(case))


def create_blend_method(load_model: ModelFactory, **inputs: Any) -> Method:
    return lambda case: case.generate_image(load_model(case), **inputs)


class Sweep(NamedTuple):
    """One method over a range of λ."""

    load_model: ModelFactory
    label_prefix: str
    special_labels: dict[float, str]
    """By λ. These values are also part of the sweep."""
    blend: str = BlendConfig.blend

    @property
    def labels(self) -> dict[float, str]:
        """By ascending λ."""
        return {
            value: self.special_labels.get(value, f"{self.label_prefix}λ {value:g}")
            for value in sorted({0, *SWEEP_LAMBDAS, *self.special_labels})
        }

    def create_methods(self) -> dict[str, Method]:
        """Omits `STYLE_ONLY`, which is the same image in every sweep with the trained SSE."""
        return {
            label: create_blend_method(self.load_model, blend=self.blend, lambda_value=value)
            for value, label in self.labels.items()
            if label != STYLE_ONLY
        }


SWEEPS = {
    SSE_SWEEP: Sweep(load_sse, "", {DEFAULT_LAMBDA: DEFAULT}),
    WITH_SPA: Sweep(load_sse_and_spa, f"{WITH_SPA}, ", {0: STYLE_ONLY, DEFAULT_LAMBDA: WITH_SPA}),
    INSTANT: Sweep(load_reference, f"{INSTANT}, ", {DEFAULT_LAMBDA: INSTANT}),
    ZEROED: Sweep(load_zeroed_sse, f"{ZEROED}, ", {DEFAULT_LAMBDA: ZEROED}),
    PAPER_SWEEP: Sweep(
        load_sse_and_spa, f"{PAPER_SWEEP}, ", {0: STYLE_ONLY, 0.6: "paper blend, λ 0.6"}, "paper"
    ),
}


def run_empty_latent(case: EvaluationCase) -> Tensor:
    """Make a landscape image narrower and any other image wider, at the same area."""
    height, width = get_image_size(case.resize_content_image())
    width = round(width / ASPECT_RATIO_FACTOR if width > height else width * ASPECT_RATIO_FACTOR)
    height, width = compute_target_size(height, width, case.config.resolution)
    latent = run_node("EmptyLatentImage", width=width, height=height)
    return case.generate_image(load_sse_and_spa(case), latent_image=latent)


def run_upscaled(case: EvaluationCase) -> Tensor:
    latent = case.nodes.encode_image(case.resize_content_image(UPSCALE_FACTOR))
    return case.sample_blended(case.get_adapters(), latent_image=latent)


def run_masked(case: EvaluationCase) -> Tensor:
    lambda_map = run_node("UltraStyleLambdaMask", mask=case.mask, background=DEFAULT_LAMBDA)
    return case.sample_blended(case.get_adapters(), lambda_map=lambda_map)


def run_img2img(case: EvaluationCase, denoise: float) -> Tensor:
    return case.sample_merged(case.get_adapters()[SSE], denoise=denoise)


def run_merged_loras(case: EvaluationCase, strength: float) -> Tensor:
    return case.sample_merged(*case.get_adapters(use_spa=True).values(), strength=strength)


def run_cross_fade(case: EvaluationCase) -> Tensor:
    return case.resize_content_image().lerp(case.resize_style_to_content(), 0.5)


def run_color_transfer(case: EvaluationCase) -> Tensor:
    return apply_adain(case.resize_content_image(), case.style_image, (1, 2)).clamp(0, 1)


# By the label of the control, from which each differs in one respect.
ABLATIONS: dict[str, dict[str, Method]] = {
    DEFAULT: {
        "no histogram loss": create_config_ablation(sse_histogram_loss=0.0),
        "no patch diversity": create_config_ablation(sse_diversity_loss=0.0),
        "no curriculum": create_config_ablation(curriculum=False),
        "no noise offset": create_config_ablation(sse_noise_offset=0.0),
        "subject block trained": create_config_ablation(sse_subject_block=True),
    },
    WITH_SPA: {
        "SPA, no occlusion": create_config_ablation(use_spa=True, spa_occlusion=0.0),
        "SPA, no aspect variation": create_config_ablation(use_spa=True, spa_aspect=0.0),
        "SPA, no warp": create_config_ablation(use_spa=True, spa_warp=0.0),
        "SPA, no noise loss": create_config_ablation(use_spa=True, spa_noise_loss=0.0),
        **{label: create_strategy_ablation(strategy) for label, strategy in STRATEGIES.items()},
    },
    PAPER_MIDPOINT: {
        "averaged weights": partial(run_merged_loras, strength=0.5),
        "paper preset and blend": run_paper_preset,
    },
}
# Joint training is the paper's Table 2, static α its Table 3, and averaged weights its Table 4.
PAPER_TABLES: dict[str, Method] = {
    PAPER_UNCOUPLED: create_strategy_ablation(None, **PAPER_INPUTS),
    **{
        f"{PAPER_SWEEP}, {label}": create_strategy_ablation(strategy, **PAPER_INPUTS)
        for label, strategy in STRATEGIES.items()
    },
    "coupled, averaged weights": run_averaged_coupled_adapters,
}
CONTROLS = {label: control for control, methods in ABLATIONS.items() for label in methods} | {
    label: PAPER_UNCOUPLED if label == PAPER_COUPLED else PAPER_COUPLED
    for label in PAPER_TABLES
    if label != PAPER_UNCOUPLED
}
SWEEP_METHODS = {STYLE_ONLY: create_blend_method(load_sse, lambda_value=0)} | {
    label: method for sweep in SWEEPS.values() for label, method in sweep.create_methods().items()
}


def select_sweep_methods(*labels: str) -> dict[str, Method]:
    return {label: SWEEP_METHODS[label] for label in labels}


METHOD_GROUPS: dict[str, dict[str, Method]] = {
    "known": {
        CONTENT_IMAGE: EvaluationCase.resize_content_image,
        STYLE_IMAGE: lambda case: resize_to_resolution(case.style_image, case.config.resolution),
        "cross-fade": run_cross_fade,
        RECOLORED: run_color_transfer,
    },
    "ours": {
        **select_sweep_methods(*SWEEPS[SSE_SWEEP].labels.values(), WITH_SPA, INSTANT, ZEROED),
        WITH_REFERENCE: create_blend_method(load_sse_and_reference),
        EMPTY_LATENT: run_empty_latent,
        "colour 0": create_blend_method(load_sse, colour=0),
        f"{UPSCALE_FACTOR:g} times the size": run_upscaled,
        MASKED: run_masked,
    },
    "sweeps": SWEEP_METHODS,
    "paper": SWEEPS[PAPER_SWEEP].create_methods(),
    "baselines": {
        "B-LoRA": run_b_lora,
        "ConsisLoRA": run_consis_lora,
        STYLE_ID: run_style_id,
        "StyleAligned": run_style_aligned,
        "stacked LoRAs": partial(run_merged_loras, strength=1),
        "img2img, denoise 0.4": partial(run_img2img, denoise=0.4),
        "img2img, denoise 0.6": partial(run_img2img, denoise=0.6),
    },
    "ablations": {
        label: method
        for control, methods in ABLATIONS.items()
        for label, method in (select_sweep_methods(control) | methods).items()
    },
    "tables": PAPER_TABLES,
}
