"""The cost of Python and kernel launches, which bounds a fast GPU at batch size 1.

It shows on a CPU with SDXL's 70 transformer blocks at the smallest width, on a few latent pixels.
"""

import statistics
import time
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from itertools import pairwise
from typing import Any, NamedTuple

import torch
from comfy.patcher_extension import WrappersMP
from torch.utils._python_dispatch import TorchDispatchMode

from ...comfyui.headless.executor import run_node
from ...comfyui.headless.workflows import StandardNodes
from ...comfyui.training.denoiser import SDXLDenoiser
from ...comfyui.training.unet import MemoryPolicy
from ...config import PRESETS, SAMPLER_DEFAULTS, SSE, build_adapter_config
from ...miniature.networks import UNET_CONFIG, build_clip
from ...training.dataset import EncodedImage, get_crop_size
from ...training.trainer import AdapterTrainer
from .diffusers_peer import DiffusersTrainer
from .estimates import count_image_flops
from .random_sdxl import create_random_model

WIDTH = 32
# The miniature's text width, because a prompt's projections at SDXL's would be real arithmetic.
TEXT_CONFIG = {name: UNET_CONFIG[name] for name in ("context_dim", "adm_in_channels")}
CONFIG = replace(PRESETS["standard"], resolution=64, sse_crop=0.5)
WARMUP_STEP_COUNT = 2
# Besides views, these launch no kernel.
UNCOUNTED_NAMES = ("empty", "_unsafe_view", "_record_function")


class OperatorCounter(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.count = 0

    def __torch_dispatch__(self, operation: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_free = operation.is_view or any(name in operation.name() for name in UNCOUNTED_NAMES)
        self.count += not is_free
        return operation(*args, **kwargs or {})


def count_operators(function: Callable[[], Any]) -> int:
    with OperatorCounter() as counter:
        function()
    return counter.count


def create_dispatch_nodes(vae: Any) -> StandardNodes:
    return StandardNodes(run_node, create_random_model(WIDTH, TEXT_CONFIG), build_clip(), vae)


def create_training_steps(nodes: StandardNodes) -> dict[str, Callable[[], Any]]:
    """Return SSE's step and the peer's, with equal layers, rank, sample and precision."""
    config, latent = build_adapter_config(SSE, CONFIG, seed=0), torch.randn(1, 4, 8, 8)
    height, width = get_crop_size(latent, config)
    denoiser = SDXLDenoiser(nodes.model, nodes.clip, {config: height * width}, MemoryPolicy(False))
    peer = DiffusersTrainer(nodes.model, config, denoiser.contexts[SSE], denoiser.pooled)
    return {
        "UltraStyle": AdapterTrainer(denoiser, config, [EncodedImage(latent)]).train_step,
        "diffusers with peft": lambda: peer.train_step(latent[..., :height, :width]),
    }


def measure_training(nodes: StandardNodes, round_count: int) -> dict[str, Any]:
    """The steps are interleaved, so that drift in the machine's speed affects both."""
    steps = create_training_steps(nodes)
    durations: dict[str, list[float]] = {label: [] for label in steps}
    for label, run_step in list(steps.items()) * (WARMUP_STEP_COUNT + round_count):
        start = time.perf_counter()
        run_step()
        durations[label].append(time.perf_counter() - start)
    counts = {label: count_operators(run_step) for label, run_step in steps.items()}
    seconds = {key: statistics.median(item[WARMUP_STEP_COUNT:]) for key, item in durations.items()}
    our_seconds, peer_seconds = seconds.values()
    return {
        "train_operator_count": counts["UltraStyle"],
        "train_dispatch_speedup": round(peer_seconds / our_seconds, 2),
        "train_operators_per_step": counts,
        "train_seconds_per_step": seconds,
    }


class SamplerTrace(NamedTuple):
    step_operator_count: int
    """The median."""
    total_operator_count: int
    calls: Counter[tuple[int, ...]]
    """Of the UNet, by batch size and token count."""


def trace_sampler(nodes: StandardNodes, model: Any, **inputs: Any) -> SamplerTrace:
    totals, calls = [], Counter[tuple[int, ...]]()

    def record_step(executor: Any, *args: Any, **kwargs: Any) -> Any:
        totals.append(counter.count)
        return executor(*args, **kwargs)

    def record_call(_module: Any, _args: Any, kwargs: dict[str, Any]) -> None:
        calls[kwargs["context"].shape[:2]] += 1

    model = model.clone()
    model.add_wrapper_with_key(WrappersMP.PREDICT_NOISE, __name__, record_step)
    hook = model.model.diffusion_model.register_forward_pre_hook(record_call, with_kwargs=True)
    with hook, OperatorCounter() as counter:
        nodes.run_sampler(model, **SAMPLER_DEFAULTS | inputs)
    median = statistics.median_low(end - start for start, end in pairwise(totals))
    return SamplerTrace(median, counter.count, calls)


def measure_sampling(nodes: StandardNodes) -> dict[str, Any]:
    """Compare the default blend of one style with KSampler, in which that style is merged."""
    content_image, style_image = torch.rand(2, 1, CONFIG.resolution, CONFIG.resolution, 3)
    images = {"content_image": content_image, "style_image": style_image}
    outputs = nodes.run_trainer(replace(CONFIG, sse_steps=1), train_spa=False, **images)
    sse, inputs = outputs.adapters[SSE], {"latent_image": outputs.latent}
    merged = run_node("LoraLoaderModelOnly", model=nodes.model, lora_name=f"ultrastyle/{sse.name}")
    our_count, our_total, our_calls = trace_sampler(
        nodes, nodes.load_adapters({SSE: sse}), **inputs
    )
    peer_count, peer_total, peer_calls = trace_sampler(nodes, merged, node_id="KSampler", **inputs)
    # The blend also encodes the recolored content.
    our_flops = count_image_flops(our_calls, nodes.vae, encoding_count=1)
    peer_flops = count_image_flops(peer_calls, nodes.vae, encoding_count=0)
    return {
        "sample_operator_ratio": round(our_count / peer_count, 2),
        "sample_image_operator_ratio": round(our_total / peer_total, 2),
        "sample_image_cost": round(our_flops / peer_flops, 2),
        "sample_operators_per_step": {"UltraStyle": our_count, "KSampler": peer_count},
    }
