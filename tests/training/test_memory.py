"""The memory plan, against a count of live fake tensors on full SDXL."""

from contextlib import nullcontext

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from ultrastyle.config import SPA, SSE, TrainingConfig, build_adapter_config
from ultrastyle.evaluation.benchmarks.estimates import (
    GIB,
    HALF,
    build_preset_configs,
    estimate_pass_bytes,
    estimate_sdxl_requirements,
)
from ultrastyle.training.memory import BYTES_PER_LORA_PARAMETER, RESERVED_BYTES, plan_memory


@pytest.mark.parametrize(
    ("role", "dtypes", "free_gib", "is_checkpointed", "has_fused_attention"),
    [
        (SPA, (HALF, HALF), 9.6, False, True),
        (SSE, (HALF, HALF), 9.1, False, True),
        (SPA, (HALF, HALF), 7, True, True),
        (SSE, (torch.float8_e4m3fn, HALF), 7, True, True),
        # A GTX 1660.
        (SPA, (torch.float16, torch.float32), 5, True, True),
        (SPA, (HALF, HALF), 9.6, False, False),
        (SPA, (HALF, HALF), 6.3, True, False),
    ],
    ids=str,
)
def test_the_plan_bounds_the_peak_of_a_pass(
    role, dtypes, free_gib, is_checkpointed, has_fused_attention
):
    """`dtypes` are the storage and compute dtypes."""
    config = build_adapter_config(role, TrainingConfig(convolutions=True), seed=0)
    requirements = estimate_sdxl_requirements([config], *dtypes)
    block_count, resident_bytes, _ = plan_memory(free_gib * GIB, requirements)
    assert (block_count is not None) == is_checkpointed
    weight_bytes = resident_bytes + requirements.lora_parameter_count * BYTES_PER_LORA_PARAMETER
    with nullcontext() if has_fused_attention else sdpa_kernel(SDPBackend.MATH):
        pass_bytes = estimate_pass_bytes(config, block_count, *dtypes)
    peak_bytes = weight_bytes + pass_bytes + RESERVED_BYTES
    assert 0.7 * free_gib < peak_bytes / GIB < free_gib


def test_less_memory_checkpoints_more_blocks_and_then_offloads():
    requirements = estimate_sdxl_requirements(build_preset_configs("standard"), HALF)
    plans = [plan_memory(gib * GIB, requirements) for gib in (11, 9, 7, 5)]
    block_counts, resident_bytes, _ = zip(*plans, strict=True)
    assert block_counts[0] is None
    assert block_counts[1] > block_counts[2] > block_counts[3] == 0
    assert requirements.base_bytes == resident_bytes[2] > resident_bytes[3]
    assert plan_memory(99 * GIB, requirements, always_checkpoint=True)[0] == 0


@pytest.mark.parametrize(("free_gib", "expected"), [(7, 1), (15, 1), (23, 2), (39, 4)])
def test_a_micro_batch_fits_in_the_free_memory(free_gib, expected):
    requirements = estimate_sdxl_requirements(build_preset_configs("standard"), HALF)
    assert plan_memory(free_gib * GIB, requirements).micro_batch_size == expected
    assert plan_memory(free_gib * GIB, requirements, always_checkpoint=True).micro_batch_size == 1
