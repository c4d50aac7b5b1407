"""Plans gradient checkpointing and weight offloading from the available memory."""

from typing import NamedTuple

from ..config import SPA, SSE, AdapterRole

# Peak activations of a pass on full SDXL, in elements per latent pixel. SSE's is higher because
# its backward pass includes the encoder. The tests verify these counts.
ACTIVATIONS_PER_PIXEL = {SPA: 130_000, SSE: 200_000}
CHECKPOINTED_ACTIVATIONS_PER_PIXEL = 22_000
# For one of the 60 transformer blocks at the deepest level, which have the highest ratio of
# compute to activation memory.
DEEP_BLOCK_ACTIVATIONS_PER_PIXEL = 2_000
DEEP_BLOCK_PARAMETER_COUNT = 35_000_000
# fp32 master weights, two AdamW moments, half-precision compute weights, both gradients, and the
# concatenated LoRAs of Q, K and V.
BYTES_PER_LORA_PARAMETER = 23
# For kernel workspaces and allocator fragmentation.
RESERVED_BYTES = 300 * 2**20
# Fraction of the remaining VRAM used for larger batches, or for blocks that skip checkpointing.
SURPLUS_FRACTION = 0.5


class MemoryPlan(NamedTuple):
    uncheckpointed_block_count: int | None
    """The number of deep blocks that skip gradient checkpointing. None disables it everywhere."""
    resident_bytes: float
    """The size of the base weights kept on the device. The rest is copied on use."""
    micro_batch_size: int = 1
    """The largest number of samples in one pass. The gradients of a step's passes are summed."""


class MemoryRequirements(NamedTuple):
    base_bytes: int
    cast_bytes: int
    """The size of narrower weights in the compute dtype, retained without checkpointing."""
    lora_parameter_count: int
    latent_pixel_counts: dict[AdapterRole, int]
    element_bytes: int
    prompt_bytes: int
    """The size of the cached K and V of every adapter's prompt."""


def plan_memory(
    free_bytes: float, requirements: MemoryRequirements, always_checkpoint: bool = False
) -> MemoryPlan:
    """Return the fastest plan that fits in `free_bytes`.

    Planned in advance, because on Windows exceeding VRAM pages to RAM and raises no error.
    """
    base_bytes, cast_bytes, parameter_count, pixel_counts, element_bytes, prompt_bytes = (
        requirements
    )
    lora_bytes = parameter_count * BYTES_PER_LORA_PARAMETER
    available_bytes = free_bytes - RESERVED_BYTES - lora_bytes - base_bytes - prompt_bytes
    activations = max(ACTIVATIONS_PER_PIXEL[role] * count for role, count in pixel_counts.items())
    sample_bytes = activations * element_bytes
    if (spare_bytes := available_bytes - cast_bytes - sample_bytes) >= 0 and not always_checkpoint:
        return MemoryPlan(None, base_bytes, 1 + int(SURPLUS_FRACTION * spare_bytes / sample_bytes))
    pixel_count = max(pixel_counts.values())
    available_bytes -= CHECKPOINTED_ACTIVATIONS_PER_PIXEL * pixel_count * element_bytes
    block_elements = DEEP_BLOCK_ACTIVATIONS_PER_PIXEL * pixel_count
    block_elements += DEEP_BLOCK_PARAMETER_COUNT if cast_bytes else 0
    surplus_bytes = 0 if always_checkpoint else SURPLUS_FRACTION * max(available_bytes, 0)
    return MemoryPlan(
        int(surplus_bytes / (block_elements * element_bytes)),
        resident_bytes=max(base_bytes + min(available_bytes, 0), 0),
    )
