"""Times a training step and a sampling step against ComfyUI's built-in nodes and diffusers."""

import math
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from itertools import count
from typing import Any

import torch

from ...comfyui.headless.executor import get_default_inputs, run_node
from ...comfyui.headless.workflows import StandardNodes, TrainerOutputs
from ...comfyui.training.denoiser import SDXLDenoiser
from ...comfyui.training.unet import MemoryPolicy, get_training_dtype, unload_models
from ...config import PRESETS, SAMPLER_DEFAULTS, SPA, SSE, build_adapter_config
from ...training.dataset import TrainingSample, get_crop_size
from ...training.lora import TrainableLora
from .diffusers_peer import DiffusersTrainer
from .timer import StepTimer

BUILTIN_TRAINING = ("train, stock", "train, stock, bypass mode")
MERGED_SAMPLING, HOOK_SAMPLING = "sample, one merged LoRA", "sample, stock masked hooks"
BATCH_SIZE = 4
# Suffixes of the training cases' labels.
CHECKPOINTED, BATCHED = ", checkpointed", f", batch {BATCH_SIZE}"
COMPILED, GRAPHS = ", compiled", ", CUDA graphs"
OURS, DIFFUSERS = "train, SSE", "train, diffusers"
# Each ratio is the fastest of the first cases over the fastest of the second.
RATIOS = {
    "train_speedup": (BUILTIN_TRAINING, [OURS]),
    "train_speedup_both_checkpointed": (BUILTIN_TRAINING, [OURS + CHECKPOINTED]),
    **{
        f"train_speedup_diffusers{key}": (
            [DIFFUSERS + variant, DIFFUSERS + variant + COMPILED],
            [OURS + variant, OURS + variant + GRAPHS],
        )
        for key, variant in {"": "", "_checkpointed": CHECKPOINTED, "_batch_4": BATCHED}.items()
    },
    "train_overhead": ([OURS], ["train, bare passes"]),
    "sample_cost": (["sample, layered"], [MERGED_SAMPLING]),
    "sample_speedup": ([HOOK_SAMPLING], ["sample, layered"]),
    "sample_cost_masked": (["sample, layered, masked"], [MERGED_SAMPLING]),
    "sample_speedup_full_blend": ([HOOK_SAMPLING], ["sample, paper, masked"]),
}
TRAINED_LAYERS = {
    "ours": "SSE's: attention in the encoder and decoder",
    "diffusers": "SSE's",
    "stock": "every layer",
}
# The timed sampling steps are consecutive ones of the default schedule, starting here.
FIRST_STEP_INDEX = 8


class ThroughputBenchmark:
    def __init__(
        self, nodes: StandardNodes, resolution: int, step_count: int, compiles_peer: bool = True
    ) -> None:
        self.nodes, self.compiles_peer = nodes, compiles_peer
        self.step_count = step_count
        self.timer = StepTimer()
        self.seeds = count()
        self.config = replace(
            PRESETS["standard"], resolution=resolution, spa_steps=1, sse_steps=step_count
        )
        self.image = torch.rand(1, resolution, resolution, 3)
        self.prompt = nodes.encode_prompt()
        outputs = self.run_trainer({}, content_image=self.image)
        self.adapters, self.latent = outputs.adapters, outputs.latent
        self.sse_config = build_adapter_config(SSE, self.config, seed=0)
        height, width = get_crop_size(self.latent["samples"], self.sse_config)
        self.crop = self.latent["samples"][..., :height, :width]
        # λ is 1 in the left half and 0.5 in the right half.
        self.mask = torch.ones(1, *self.latent["samples"].shape[-2:])
        self.mask[..., self.mask.shape[-1] // 2 :] = 0.5

    def run_trainer(self, options: dict[str, Any], **inputs: Any) -> TrainerOutputs:
        config, seed = replace(self.config, **options), next(self.seeds)
        return self.nodes.run_trainer(config, style_image=self.image, training_seed=seed, **inputs)

    def run_diffusers_trainer(self, options: dict[str, Any], is_compiled: bool) -> None:
        """`options` are fields of `TrainingConfig`."""
        model, config = self.nodes.model, replace(self.config, **options)
        [(context, extras)] = self.nodes.encode_prompt(triggers=[SSE.trigger])
        unload_models()
        peer = DiffusersTrainer(model, self.sse_config, context, extras["pooled_output"])
        if config.always_checkpoint:
            peer.unet.enable_gradient_checkpointing()
        if is_compiled:
            peer.unet.compile_repeated_blocks(dynamic=False)
        latent = self.crop.to(model.load_device).repeat(config.batch_size, 1, 1, 1)
        for _ in range(self.step_count):
            peer.train_step(latent)

    def run_forward_backward(self) -> None:
        """Run SSE's forward and backward passes without the rest of a step."""
        sample_sizes = {self.sse_config: self.crop[0, 0].numel()}
        policy = MemoryPolicy(always_checkpoint=False)
        denoiser = SDXLDenoiser(self.nodes.model, self.nodes.clip, sample_sizes, policy)
        lora = TrainableLora(denoiser, self.sse_config)
        crop, sigma = self.crop.to(denoiser.device, copy=True), denoiser.sigmas[-1]
        sample = TrainingSample(crop, crop, None, (self.config.resolution,) * 2, (0, 0))
        inputs = denoiser.encode_inputs(sample, self.crop, sigma)
        for _ in range(self.step_count):
            lora.compute_gradient(denoiser.predict_denoised(SSE, inputs).mean())
            self.timer.record_timestamp()

    def run_builtin_trainer(self, **inputs: Any) -> None:
        model = self.nodes.model
        precision = "fp32" if get_training_dtype(model.load_device) == torch.float32 else "bf16"
        run_node(
            "TrainLoraNode",
            model=model,
            # ComfyUI 0.3.75 fails on a single latent. A step still uses one sample.
            latents=({"samples": self.crop},) * 2,
            positive=self.prompt,
            steps=self.step_count,
            rank=self.config.rank,
            training_dtype=precision,
            lora_dtype=precision,
            **inputs,
        )

    def run_sampler(self, model: Any, **inputs: Any) -> None:
        def record_step(arguments: dict[str, Any]) -> Any:
            self.timer.record_timestamp()
            return arguments["denoised"]

        model = model.clone()
        model.set_model_sampler_post_cfg_function(record_step)
        self.nodes.run_sampler(
            model,
            "KSamplerAdvanced",
            latent_image=self.latent,
            start_at_step=FIRST_STEP_INDEX,
            end_at_step=FIRST_STEP_INDEX + self.step_count,
            return_with_leftover_noise="enable",
            **SAMPLER_DEFAULTS | inputs,
        )

    def run_blend(self, model: Any, **inputs: Any) -> None:
        self.run_sampler(run_node("UltraStyleDICModel", model=model, **inputs))

    def build_hook_conditioning(self) -> dict[str, Any]:
        """Return masked prompts with hook LoRAs, which compute the same image as `paper`."""
        conditioning: dict[str, Any] = {"positive": [], "negative": []}
        for role, mask in ((SPA, self.mask), (SSE, 1 - self.mask)):
            lora_name = f"ultrastyle/{self.adapters[role].name}"
            hooks = run_node("CreateHookLoraModelOnly", lora_name=lora_name)
            positive = self.nodes.encode_prompt(triggers=[role.trigger])
            for name, prompt in (("positive", positive), ("negative", self.prompt)):
                conditioning[name] += run_node(
                    "ConditioningSetProperties", cond_NEW=prompt, mask=mask, hooks=hooks
                )
        return conditioning

    def build_training_cases(self) -> dict[str, Callable[[], Any]]:
        """Batches and graphs only on a GPU, because a CPU is bound by arithmetic."""
        is_cuda = self.nodes.model.load_device.type == "cuda"
        variants: dict[str, dict[str, Any]] = {"": {}, CHECKPOINTED: {"always_checkpoint": True}}
        variants |= {BATCHED: {"batch_size": BATCH_SIZE}} if is_cuda else {}
        cases: dict[str, Callable[[], Any]] = {"train, bare passes": self.run_forward_backward}
        for label, options in variants.items():
            cases[OURS + label] = partial(self.run_trainer, options)
            if is_cuda:
                graph_options = options | {"cuda_graphs": True}
                cases[OURS + label + GRAPHS] = partial(self.run_trainer, graph_options)
            run_peer = partial(self.run_diffusers_trainer, options)
            cases[DIFFUSERS + label] = partial(run_peer, is_compiled=False)
            if self.compiles_peer:
                cases[DIFFUSERS + label + COMPILED] = partial(run_peer, is_compiled=True)
        cases[BUILTIN_TRAINING[0]] = self.run_builtin_trainer
        if "bypass_mode" in get_default_inputs("TrainLoraNode"):
            cases[BUILTIN_TRAINING[1]] = partial(self.run_builtin_trainer, bypass_mode=True)
        return cases

    def build_cases(self) -> dict[str, Callable[[], Any]]:
        base_model, sse = self.nodes.model, self.adapters[SSE]
        lora_name = f"ultrastyle/{sse.name}"
        merged_model = run_node("LoraLoaderModelOnly", model=base_model, lora_name=lora_name)
        style_model = self.nodes.load_adapters({SSE: sse})
        pair_model = self.nodes.load_adapters(self.adapters)
        lambda_map = run_node("UltraStyleLambdaMask", mask=self.mask)
        run_masked = partial(self.run_blend, lambda_map=lambda_map)
        return {
            **self.build_training_cases(),
            MERGED_SAMPLING: partial(self.run_sampler, merged_model),
            HOOK_SAMPLING: partial(self.run_sampler, base_model, **self.build_hook_conditioning()),
            "sample, layered": partial(self.run_blend, style_model),
            "sample, layered, masked": partial(run_masked, style_model),
            "sample, paper, masked": partial(run_masked, pair_model, blend="paper"),
        }

    def run_benchmark(self, round_count: int) -> dict[str, Any]:
        report = self.timer.measure_cases(self.build_cases(), round_count)
        medians = {label: item["median"] for label, item in report["seconds_per_step"].items()}

        def find_fastest(labels: Iterable[str]) -> float:
            return min(medians.get(label, math.inf) for label in labels)

        ratios = {key: find_fastest(a) / find_fastest(b) for key, (a, b) in RATIOS.items()}
        return {
            **{key: round(ratio, 2) for key, ratio in ratios.items() if 0 < ratio < math.inf},
            "layers_trained": TRAINED_LAYERS,
            **report,
        }
