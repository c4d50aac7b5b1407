"""FLOPs and memory on full-size SDXL, counted on meta and fake tensors."""

import copy
import functools
import math
import weakref
from collections.abc import Callable, Iterable, Mapping
from contextlib import closing
from typing import Any, NamedTuple

import comfy.model_management
import torch
from comfy.ldm.modules.attention import attention_pytorch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn.functional import scaled_dot_product_attention
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.flop_counter import FlopCounterMode

from ...comfyui.sampling.loaded_adapter import LoadedAdapter
from ...comfyui.sampling.lora_switch import LoraSwitch
from ...comfyui.training.attention import select_attention_function
from ...comfyui.training.transformer import PASS_OPTION, PassOptions, fuse_transformers
from ...comfyui.training.unet import (
    create_meta_unet,
    enable_gradient_checkpointing,
    estimate_memory_requirements,
    register_weight_casts,
)
from ...config import PRESETS, SPA, SSE, AdapterConfig, BlendConfig, build_adapter_config
from ...lora.serialization import LoraWeights
from ...ops.image import VAE_SCALE_FACTOR
from ...sampling.blend import blend_layered, compute_layered_weights, replace_noise
from ...training.augmentations import AUGMENTED_IMAGE_COUNT
from ...training.dataset import get_crop_size
from ...training.lora import bind_flat_weights, get_target_modules, inject_lora, list_lora_matrices
from ...training.memory import BYTES_PER_LORA_PARAMETER, MemoryRequirements, plan_memory
from .random_sdxl import SDXL_CONFIG

GIB = 2**30
HALF = torch.bfloat16
CUDA_CONTEXT_BYTES = GIB / 2
# SDXL's two text encoders stay in CPU RAM.
TEXT_ENCODER_PARAMETER_COUNT = 818_000_000
PROMPT_TOKEN_COUNT, PROMPT_AND_TRIGGER_TOKEN_COUNT = 77, 154
# A checkpoint has 12 bytes per parameter, and three copies of it exist while it is written.
CHECKPOINT_BYTES_PER_PARAMETER = 3 * 12


class PeakMemoryTracker(TorchDispatchMode):
    """Tracks the peak total size of live tensors, excluding `weights`."""

    def __init__(self, weights: Iterable[Tensor] = ()) -> None:
        super().__init__()
        self.sizes = {weight.untyped_storage()._cdata: 0 for weight in weights}
        self.peak_bytes = 0

    def __torch_dispatch__(self, operation: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operation(*args, **kwargs or {})
        for tensor in filter(torch.is_tensor, tree_leaves(result)):
            storage = tensor.untyped_storage()
            if storage._cdata not in self.sizes:
                self.sizes[storage._cdata] = storage.nbytes()
                weakref.finalize(storage, self.sizes.pop, storage._cdata)
                self.peak_bytes = max(self.peak_bytes, sum(self.sizes.values()))
        return result


def create_meta_sdxl(*configs: AdapterConfig) -> Any:
    unet = create_meta_unet(SDXL_CONFIG).requires_grad_(False)
    for config in configs:
        inject_lora(unet, config)
    return unet


def create_training_sdxl(config: AdapterConfig) -> Any:
    unet = create_meta_sdxl()
    fuse_transformers(unet)
    inject_lora(unet, config)
    return unet


def bind_empty_lora(unet: Any, config: AdapterConfig, create_tensor: Callable[..., Tensor]) -> None:
    modules = list_lora_matrices(unet, config)
    bind_flat_weights(modules, create_tensor(sum(module.weight.numel() for module in modules)))


def create_meta_encoder(vae: Any) -> Any:
    return copy.deepcopy(vae.first_stage_model.encoder).to("meta", torch.float32)


def create_fake_half(*shape: int) -> Tensor:
    return torch.empty(shape, dtype=HALF)


def assign_fake_weights(
    network: torch.nn.Module, frozen_dtype: torch.dtype = HALF, dtype: torch.dtype = HALF
) -> None:
    """Call under `FakeTensorMode`."""
    for module in network.modules():
        for name, weight in list(module.named_parameters(recurse=False)):
            fake = torch.empty(weight.shape, dtype=dtype if weight.requires_grad else frozen_dtype)
            setattr(module, name, torch.nn.Parameter(fake, weight.requires_grad))


def compute_pytorch_attention(_default: Any, *args: Any, **kwargs: Any) -> Tensor:
    return attention_pytorch(*args, **kwargs)


def run_unet(
    unet: Any,
    side: int,
    create_tensor: Callable[..., Tensor],
    batch_size: int = 1,
    token_count: int = PROMPT_AND_TRIGGER_TOKEN_COUNT,
    options: PassOptions | None = None,
) -> Tensor:
    """`options` are for a UNet with fused blocks."""
    shapes = (4, side, side), (), (token_count, 2048), (2816,)
    inputs = (create_tensor(batch_size, *shape) for shape in shapes)
    # ComfyUI's default on a CPU is not the attention that a GPU runs.
    override = {"optimized_attention_override": compute_pytorch_attention}
    return unet(*inputs, transformer_options={PASS_OPTION: options, **override})


def get_crop_side(config: AdapterConfig) -> int:
    side = config.resolution // VAE_SCALE_FACTOR
    return get_crop_size(torch.empty(side, side, device="meta"), config)[0]


def build_preset_configs(preset: str) -> list[AdapterConfig]:
    return [build_adapter_config(role, PRESETS[preset], seed=0) for role in (SPA, SSE)]


def count_flops(function: Callable[[], Any]) -> int:
    with FlopCounterMode(display=False) as counter:
        function()
    return counter.get_total_flops()


def count_encoder_flops(vae: Any) -> int:
    side = PRESETS["standard"].resolution
    return count_flops(
        lambda: create_meta_encoder(vae)(torch.empty(1, 3, side, side, device="meta"))
    )


def count_training_flops(preset: str, vae: Any) -> int:
    """Count SPA, SSE and VAE encoding, without gradient checkpointing."""
    create_tensor = functools.cache(functools.partial(torch.empty, device="meta"))

    def count_adapter_flops(config: AdapterConfig) -> int:
        unet = create_training_sdxl(config)
        bind_empty_lora(unet, config, create_tensor)
        inputs = unet, get_crop_side(config), create_tensor
        options = PassOptions((config.role.name,), scaled_dot_product_attention)
        # Caches the prompt's K and V.
        run_unet(*inputs, options=options)
        sample_flops = count_flops(lambda: run_unet(*inputs, options=options).sum().backward())
        return config.step_count * config.batch_size * sample_flops

    # The content image for the sampler and for SPA, its augmented copies, and the style image.
    encoding_flops = (AUGMENTED_IMAGE_COUNT + 3) * count_encoder_flops(vae)
    return encoding_flops + sum(map(count_adapter_flops, build_preset_configs(preset)))


def count_image_flops(calls: Mapping[tuple[int, ...], int], vae: Any, encoding_count: int) -> int:
    """Count the UNet `calls`, by batch size and token count. Those with a trigger include SSE."""
    create_tensor = functools.partial(torch.empty, device="meta")
    config = build_adapter_config(SSE, PRESETS["standard"], seed=0)
    side = config.resolution // VAE_SCALE_FACTOR
    total = encoding_count * count_encoder_flops(vae)
    for (batch_size, token_count), call_count in calls.items():
        unet = create_meta_sdxl(config) if token_count > PROMPT_TOKEN_COUNT else create_meta_sdxl()
        run_pass = functools.partial(run_unet, unet, side, create_tensor, batch_size, token_count)
        total += call_count * count_flops(run_pass)
    return total


def estimate_pass_bytes(
    config: AdapterConfig,
    uncheckpointed_block_count: int | None,
    base_dtype: torch.dtype = HALF,
    dtype: torch.dtype = HALF,
) -> int:
    """Return the peak of one forward and backward pass, excluding weights."""
    unet, side, device = create_training_sdxl(config), get_crop_side(config), torch.device("cpu")
    options = PassOptions((config.role.name,), select_attention_function(device, dtype))

    def create_tensor(*shape: int) -> Tensor:
        return torch.empty(shape, dtype=dtype)

    if uncheckpointed_block_count is not None:
        enable_gradient_checkpointing(unet, uncheckpointed_block_count)
    with FakeTensorMode(allow_non_fake_inputs=True):
        assign_fake_weights(unet, base_dtype, dtype)
        bind_empty_lora(unet, config, create_tensor)
        register_weight_casts(unet, device, dtype)
        gradients = [weight.grad for weight in unet.parameters() if weight.requires_grad]
        with PeakMemoryTracker([*unet.parameters(), *gradients]) as tracker:
            run_unet(unet, side, create_tensor, options=options).sum().backward()
    return tracker.peak_bytes


def estimate_sdxl_requirements(
    configs: list[AdapterConfig], base_dtype: torch.dtype, dtype: torch.dtype = HALF
) -> MemoryRequirements:
    sample_sizes = {config: get_crop_side(config) ** 2 for config in configs}
    state_dict = create_meta_sdxl().to(base_dtype).state_dict()
    return estimate_memory_requirements(state_dict, sample_sizes, dtype)


class MemoryEstimate(NamedTuple):
    device_bytes: float
    cpu_bytes: float


def estimate_training_bytes(vram_bytes: int, base_dtype: torch.dtype, vae: Any) -> MemoryEstimate:
    """Estimate the `standard` preset under the trainer's memory plan for `vram_bytes`."""
    configs = build_preset_configs("standard")
    requirements = estimate_sdxl_requirements(configs, base_dtype)
    free_bytes = vram_bytes - CUDA_CONTEXT_BYTES - comfy.model_management.extra_reserved_memory()
    block_count, resident_bytes, _ = plan_memory(free_bytes, requirements)
    lora_bytes = requirements.lora_parameter_count * BYTES_PER_LORA_PARAMETER
    pass_bytes = max(estimate_pass_bytes(config, block_count, base_dtype) for config in configs)
    vae_bytes = 2 * sum(weight.numel() for weight in vae.first_stage_model.parameters())
    encoder, side = create_meta_encoder(vae), PRESETS["standard"].resolution
    with FakeTensorMode(allow_non_fake_inputs=True), torch.no_grad():
        assign_fake_weights(encoder)
        with PeakMemoryTracker(encoder.parameters()) as encoding:
            encoder(create_fake_half(1, 3, side, side))
    # Images are encoded before the UNet is copied.
    device_bytes = max(resident_bytes + lora_bytes + pass_bytes, vae_bytes + encoding.peak_bytes)
    model_bytes = requirements.base_bytes + 2 * TEXT_ENCODER_PARAMETER_COUNT + vae_bytes
    offloaded_bytes = requirements.base_bytes - resident_bytes
    checkpoint_bytes = CHECKPOINT_BYTES_PER_PARAMETER * requirements.lora_parameter_count
    return MemoryEstimate(
        CUDA_CONTEXT_BYTES + device_bytes, model_bytes + offloaded_bytes + checkpoint_bytes
    )


def estimate_sampling_extra_bytes() -> int:
    """Return the memory that both adapters and the `layered` blend add to a pass, unmerged."""
    unet, configs = create_meta_sdxl(), build_preset_configs("standard")
    side = PRESETS["standard"].resolution // VAE_SCALE_FACTOR

    def create_adapter(config: AdapterConfig) -> LoadedAdapter:
        layers = {}
        for name in get_target_modules(unet, config):
            out_features, in_features = unet.get_parameter(f"{name}.weight").shape
            down, up = torch.empty(config.rank, in_features), torch.empty(out_features, config.rank)
            layers[name] = LoraWeights(down, up, config.rank)
        return LoadedAdapter(layers, strength=1)

    with FakeTensorMode(allow_non_fake_inputs=True), torch.no_grad():
        assign_fake_weights(unet)
        adapters = [create_adapter(config) for config in configs]
        with PeakMemoryTracker(unet.parameters()) as baseline:
            run_unet(unet, side, create_fake_half, batch_size=2, token_count=PROMPT_TOKEN_COUNT)
        with PeakMemoryTracker(unet.parameters()) as branches, closing(LoraSwitch()) as switch:
            for adapter in adapters:
                with switch.activate_adapter(adapter, unet, torch.device("cpu")):
                    run_unet(unet, side, create_fake_half, batch_size=2)
    # The palette transfer and the inversion's trajectory are on the CPU.
    with PeakMemoryTracker() as blending:
        x, noise_free_x, inverted_noise, latent, base_prediction = torch.randn(5, 1, 4, side, side)
        content_change, style = torch.randn(2, 2, 1, 4, side, side)
        lambda_map = torch.full((1, 1, side, side), BlendConfig.lambda_value)
        weights = compute_layered_weights(lambda_map, 1.0, BlendConfig())
        x = replace_noise(x, noise_free_x, inverted_noise, weights)
        blend_layered(latent, content_change, style, base_prediction, weights)
    return branches.peak_bytes + blending.peak_bytes - baseline.peak_bytes


def estimate_costs(vae: Any) -> dict[str, float]:
    half_estimate = estimate_training_bytes(8 * GIB, HALF, vae)
    fp8_estimate = estimate_training_bytes(6 * GIB, torch.float8_e4m3fn, vae)
    costs = {
        "pair_pflop": count_training_flops("standard", vae) / 1e15,
        "pair_pflop_draft": count_training_flops("draft", vae) / 1e15,
        "train_peak_gb": half_estimate.device_bytes / GIB,
        "train_peak_gb_fp8": fp8_estimate.device_bytes / GIB,
        "train_host_gb": half_estimate.cpu_bytes / GIB,
        "sample_extra_gb": estimate_sampling_extra_bytes() / GIB,
    }
    return {key: math.ceil(100 * value) / 100 for key, value in costs.items()}
