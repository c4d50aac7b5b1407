"""A trainable copy of ComfyUI's UNet. The original is never passed to peft."""

import functools
import math
import re
from typing import Any, NamedTuple

import comfy.float
import comfy.lora
import comfy.model_management
import comfy.ops
import torch
from comfy.cli_args import args
from comfy.ldm.modules.diffusionmodules.openaimodel import ResBlock, UNetModel
from torch import Tensor
from torch.nn.utils.parametrize import register_parametrization
from torch.utils.checkpoint import checkpoint

from ...config import AdapterConfig
from ...training.lora import count_lora_parameters, inject_lora
from ...training.memory import MemoryPlan, MemoryRequirements, plan_memory
from ..conditioning import TOKEN_COUNT
from .transformer import fuse_transformers, group_weight_keys, list_fused_blocks

KEY_PREFIX = "diffusion_model."
PROMPT_KEY = re.compile(r"attn2\.to_[kv]\.weight")
# The latent pixel count of the largest training sample of each adapter.
SampleSizes = dict[AdapterConfig, int]


class MemoryPolicy(NamedTuple):
    always_checkpoint: bool
    free_memory_fraction: float = 1.0
    uses_cuda_graphs: bool = False


def copy_to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """On MPS, a non-blocking copy can read its source after that is freed."""
    non_blocking = comfy.model_management.device_supports_non_blocking(device)
    return tensor.to(device, non_blocking=non_blocking)


class WeightCast(torch.nn.Module):
    """Copies a narrower or offloaded weight to the device and compute dtype for one pass.

    ComfyUI 0.33 casts into a reused buffer, which would corrupt the backward pass.
    """

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        super().__init__()
        self.device, self.dtype = device, dtype

    def forward(self, weight: Tensor) -> Tensor:
        return copy_to_device(weight, self.device).to(self.dtype)


def get_training_dtype(device: torch.device) -> torch.dtype:
    """Return the compute dtype. It is fp32 where fp16 is slow or returns NaN, as on a GTX 1660."""
    if comfy.model_management.should_use_bf16(device) and not args.fp16_unet:
        return torch.bfloat16
    return torch.float16 if comfy.model_management.should_use_fp16(device) else torch.float32


def get_storage_dtype(weight: Tensor, dtype: torch.dtype) -> torch.dtype:
    """Never widen a weight: ComfyUI loads fp8, or fp16 on an fp32 GPU, so that the model fits."""
    return weight.dtype if weight.element_size() < dtype.itemsize else dtype


def create_meta_unet(unet_config: dict[str, Any]) -> Any:
    return UNetModel(**unet_config, device="meta", operations=comfy.ops.disable_weight_init)


@torch.no_grad()
def merge_weight_patches(key: str, patches: list[Any], device: torch.device) -> Tensor:
    """Return the weight `key` in its original dtype, with upstream LoRAs merged."""
    (weight, _), *loras = patches
    if not loras:
        return weight.detach()
    merged = comfy.lora.calculate_weight(loras, weight.to(device, torch.float32, copy=True), key)
    return comfy.float.stochastic_rounding(merged, weight.dtype)


def enable_gradient_checkpointing(unet: Any, uncheckpointed_block_count: int) -> None:
    """Checkpoint every block except the last transformer blocks of the deepest level."""
    width = unet.model_channels * unet.channel_mult[-1]
    blocks = list_fused_blocks(unet)
    deep_blocks = [block for block in reversed(blocks) if math.prod(block.head_size) == width]
    for block in set(blocks) - set(deep_blocks[:uncheckpointed_block_count]):
        block.is_checkpointed = True
    for module in unet.modules():
        if isinstance(module, ResBlock):
            module.forward = functools.partial(
                checkpoint, module.forward, use_reentrant=False, preserve_rng_state=False
            )


def register_weight_casts(unet: torch.nn.Module, device: torch.device, dtype: torch.dtype) -> None:
    for module in list(unet.modules()):
        for name, weight in list(module.named_parameters(recurse=False)):
            # The adapters' weights are still on the meta device.
            if not weight.is_meta and (weight.device.type, weight.dtype) != (device.type, dtype):
                register_parametrization(module, name, WeightCast(device, dtype), unsafe=True)


def estimate_memory_requirements(
    state_dict: dict[str, Tensor], sample_sizes: SampleSizes, dtype: torch.dtype
) -> MemoryRequirements:
    weights = state_dict.values()
    cast_weights = (weight for weight in weights if get_storage_dtype(weight, dtype) != dtype)
    prompt_width = sum(len(weight) for key, weight in state_dict.items() if PROMPT_KEY.search(key))
    return MemoryRequirements(
        sum(weight.numel() * get_storage_dtype(weight, dtype).itemsize for weight in weights),
        sum(weight.numel() * dtype.itemsize for weight in cast_weights),
        sum(count_lora_parameters(state_dict, config) for config in sample_sizes),
        {config.role: pixel_count for config, pixel_count in sample_sizes.items()},
        dtype.itemsize,
        # An empty prompt and a trigger.
        len(sample_sizes) * 2 * TOKEN_COUNT * prompt_width * dtype.itemsize,
    )


def unload_models() -> None:
    # Outside inference mode, moving ComfyUI's inference tensors makes them unreadable.
    with torch.inference_mode():
        comfy.model_management.unload_all_models()
    comfy.model_management.soft_empty_cache()


def copy_unet(
    model: Any, sample_sizes: SampleSizes, dtype: torch.dtype, policy: MemoryPolicy
) -> tuple[Any, MemoryPlan]:
    """Return a frozen copy, and the plan by which it is checkpointed and offloaded."""
    device, management = model.load_device, comfy.model_management
    unload_models()
    patches = model.get_key_patches(KEY_PREFIX)
    originals = {key.removeprefix(KEY_PREFIX): value[0][0] for key, value in patches.items()}
    free_bytes = management.get_free_memory(device) - management.extra_reserved_memory()
    plan = plan_memory(
        policy.free_memory_fraction * free_bytes,
        estimate_memory_requirements(originals, sample_sizes, dtype),
        policy.always_checkpoint,
    )
    state_dict, available_bytes = {}, plan.resident_bytes
    # Smallest first, so that the offloaded bytes are in the fewest tensors.
    groups = group_weight_keys(originals).items()
    for group, keys in sorted(groups, key=lambda item: originals[item[1][0]].numel()):
        original = originals[keys[0]]
        storage_dtype = get_storage_dtype(original, dtype)
        available_bytes -= len(keys) * original.numel() * storage_dtype.itemsize
        # Always copied, because autograd rejects inference tensors.
        storage = state_dict[group] = torch.empty(
            (len(keys) * len(original), *original.shape[1:]),
            dtype=storage_dtype,
            device=device if available_bytes >= 0 else "cpu",
        )
        for key, chunk in zip(keys, storage.chunk(len(keys)), strict=True):
            weight = merge_weight_patches(KEY_PREFIX + key, patches[KEY_PREFIX + key], device)
            state_dict[key] = chunk.copy_(weight)
    unet = create_meta_unet(model.model.model_config.unet_config | {"dtype": dtype})
    fuse_transformers(unet)
    unet.load_state_dict(state_dict, assign=True)
    unet.requires_grad_(False).eval()
    # Before the casts, because peft reads each base weight about 20 times.
    for config in sample_sizes:
        inject_lora(unet, config)
    register_weight_casts(unet, device, dtype)
    if plan.uncheckpointed_block_count is not None:
        enable_gradient_checkpointing(unet, plan.uncheckpointed_block_count)
    return unet, plan
