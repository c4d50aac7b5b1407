"""Variants of the method with one component changed."""

from collections.abc import Iterator
from dataclasses import asdict, replace
from typing import Any

import torch
from torch import Tensor

from ..comfyui.training.runner import COUPLED, TrainingStrategy
from ..config import PRESETS, AdapterRole
from ..lora.serialization import Adapter
from ..training.trainer import (
    StepOutput,
    Trainers,
    run_interleaved_steps,
    set_active_adapters,
    skip_completed_steps,
)
from .case import EvaluationCase, Method

# The paper's blend with equal weights, which is the counterpart of averaging the two adapters.
PAPER_INPUTS: dict[str, Any] = {"blend": "paper", "lambda_value": 0.5}


def build_uniform_step_schedule(trainers: Trainers) -> list[AdapterRole]:
    """Return the role of each step under a constant α."""
    steps = [
        ((step + 0.5) / trainer.config.step_count, role)
        for role, trainer in trainers.items()
        for step in range(trainer.config.step_count)
    ]
    return [role for _, role in sorted(steps, key=lambda step: step[0])]


def train_with_static_alpha(trainers: Trainers) -> Iterator[StepOutput]:
    return run_interleaved_steps(trainers, build_uniform_step_schedule(trainers), coupled=True)


def train_jointly(trainers: Trainers) -> Iterator[StepOutput]:
    """Update both adapters from both losses, in one phase."""
    set_active_adapters(trainers, active=trainers, trainable=trainers)
    for role in skip_completed_steps(trainers, build_uniform_step_schedule(trainers)):
        yield trainers[role].train_step([trainer.lora for trainer in trainers.values()])


STATIC = TrainingStrategy("static", train_with_static_alpha)
JOINT = TrainingStrategy("joint", train_jointly)


def zero_adapter(adapter: Adapter) -> Adapter:
    """Return `adapter` with ΔW = 0. Its palette and trigger are unchanged."""
    layers = {
        key: lora._replace(up=torch.zeros_like(lora.up)) for key, lora in adapter.layers.items()
    }
    return replace(adapter, layers=layers)


def create_config_ablation(use_spa: bool = False, **overrides: Any) -> Method:
    return lambda case: case.sample_blended(case.get_adapters(use_spa, **overrides))


def create_strategy_ablation(strategy: TrainingStrategy | None, **inputs: Any) -> Method:
    return lambda case: case.sample_blended(
        case.train_adapters(case.build_adapter_specs(), strategy), **inputs
    )


def run_averaged_coupled_adapters(case: EvaluationCase) -> Tensor:
    adapters = case.train_adapters(case.build_adapter_specs(), COUPLED)
    return case.sample_merged(*adapters.values(), strength=0.5)


def run_paper_preset(case: EvaluationCase) -> Tensor:
    """Apply the differences between the `paper` and `standard` presets to the case's config."""
    paper, standard = asdict(PRESETS["paper"]), asdict(PRESETS["standard"])
    overrides = {name: value for name, value in paper.items() if value != standard[name]}
    for name in ("spa_steps", "sse_steps"):
        overrides[name] = max(getattr(case.config, name) * paper[name] // standard[name], 1)
    return case.sample_blended(case.get_adapters(use_spa=True, **overrides), **PAPER_INPUTS)
