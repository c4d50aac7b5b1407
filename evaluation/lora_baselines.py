"""B-LoRA and ConsisLoRA. With the `standard` preset, their hyperparameters are the papers'."""

from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from torch import Tensor

from ..comfyui.training.encoding import AdapterSpec
from ..comfyui.training.runner import TrainingStrategy
from ..config import BLORA_BLOCKS, SPA, SSE, AdapterConfig
from ..lora.conversion import to_kohya_key
from ..lora.serialization import Adapter
from ..training.trainer import StepOutput, Trainers, train_adapters
from .case import EvaluationCase

RANK_FACTOR = 4
CONTENT_BLOCK, STYLE_BLOCK = BLORA_BLOCKS[SPA], BLORA_BLOCKS[SSE]
NOISE_LOSS_ONLY: dict[str, Any] = {"x0_loss_weight": 0, "noise_loss_weight": 1}


def build_baseline_spec(
    spec: AdapterSpec, reference: AdapterConfig, *blocks: str, **overrides: Any
) -> AdapterSpec:
    """Train `blocks` on the whole image with the x0 loss only, scaled from `reference`."""
    config = AdapterConfig(
        spec.config.role,
        reference.seed,
        "|".join(blocks),
        x0_loss_weight=1,
        noise_loss_weight=0,
        resolution=reference.resolution,
        step_count=reference.step_count,
        batch_size=1,
        rank=RANK_FACTOR * reference.rank,
        learning_rate=reference.learning_rate,
        trains_convolutions=False,
        uses_curriculum=False,
    )
    return replace(spec, config=replace(config, **overrides))


def filter_adapter_block(adapter: Adapter, block: str) -> Adapter:
    prefix = to_kohya_key(block)
    layers = {key: lora for key, lora in adapter.layers.items() if key.startswith(prefix)}
    return replace(adapter, layers=layers)


def run_b_lora(case: EvaluationCase) -> Tensor:
    """Frenkel et al., arXiv 2403.14572: train both blocks on each image and keep one of each."""
    specs = case.build_adapter_specs()
    reference = specs[0].config
    overrides = NOISE_LOSS_ONLY | {"learning_rate": reference.learning_rate / 2}
    blocks = BLORA_BLOCKS.values()
    adapters = case.train_adapters(
        [build_baseline_spec(spec, reference, *blocks, **overrides) for spec in specs]
    )
    return case.sample_merged(
        *(filter_adapter_block(adapters[role], block) for role, block in BLORA_BLOCKS.items())
    )


def train_with_loss_switch(trainers: Trainers) -> Iterator[StepOutput]:
    """Use the noise loss at twice the learning rate for the first third of the steps."""
    [trainer] = trainers.values()
    config, [parameter_group] = trainer.config, trainer.lora.optimizer.param_groups
    initial_config = replace(config, learning_rate=2 * config.learning_rate, **NOISE_LOSS_ONLY)
    steps = train_adapters(trainers)
    for step in range(trainer.completed_step_count, config.step_count):
        trainer.config = initial_config if step < config.step_count // 3 else config
        parameter_group["lr"] = trainer.config.learning_rate
        yield next(steps)


LOSS_SWITCH = TrainingStrategy("ConsisLoRA", train_with_loss_switch)


def run_consis_lora(case: EvaluationCase) -> Tensor:
    """Chen et al., arXiv 2503.10614: the style trains over the style image's content LoRA."""
    content_spec, style_spec = case.build_adapter_specs()
    reference = content_spec.config

    def train_content_lora(spec: AdapterSpec) -> Adapter:
        overrides = {"role": SPA, "step_count": reference.step_count * 3 // 2}
        spec = build_baseline_spec(spec, reference, CONTENT_BLOCK, STYLE_BLOCK, **overrides)
        return filter_adapter_block(case.train_adapters([spec], LOSS_SWITCH)[SPA], CONTENT_BLOCK)

    frozen_model = case.merge_adapters([train_content_lora(style_spec)])
    frozen_case = replace(case, nodes=replace(case.nodes, model=frozen_model))
    adapters = frozen_case.train_adapters([build_baseline_spec(style_spec, reference, STYLE_BLOCK)])
    return case.sample_merged(train_content_lora(content_spec), adapters[SSE])
