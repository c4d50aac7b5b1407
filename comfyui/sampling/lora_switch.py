"""Applies a different LoRA in each UNet pass, without modifying the base weights.

With spare memory, a layer runs on a merged copy of its weight, at no cost per pass. Otherwise a
forward hook adds the LoRA's output.
"""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import comfy.model_management
import comfy.ops
import torch
from torch import Tensor
from torch.nn import Module
from torch.nn.functional import conv2d, linear

from ...lora.serialization import LoraWeights
from ..allocation import pause_allocation_recorder
from .loaded_adapter import LoadedAdapter

# Merged copies take at most this fraction of the memory that sampling leaves free.
SPARE_MEMORY_FRACTION = 0.5
PLAIN_LINEAR = comfy.ops.disable_weight_init.Linear


def is_mergeable(module: Any) -> bool:
    """False for a quantized layer, and for one whose weight or forward pass a node computes."""
    return (
        all(
            getattr(type(module), name, None) is getattr(PLAIN_LINEAR, name)
            for name in ("forward", "forward_comfy_cast_weights")
        )
        and "forward" not in vars(module)
        and not (module.weight_function or module.bias_function)
    )


def get_spare_bytes(patcher: Any, latent_shape: Sequence[int], device: torch.device) -> float:
    """Return the free memory that neither a pass with CFG nor the UNet's weights will need."""
    management = comfy.model_management
    # Dynamic VRAM loads the weights during the first pass.
    required_bytes = patcher.model_size() - patcher.loaded_size()
    required_bytes += patcher.model.memory_required([2 * latent_shape[0], *latent_shape[1:]])
    required_bytes += management.minimum_inference_memory()
    return management.get_free_memory(device) - required_bytes


class LoraLayer:
    """One layer's LoRA. Its weights follow the device and dtype of the activations."""

    def __init__(self, lora: LoraWeights, strength: float, is_merged: bool) -> None:
        self.lora, self.scale = lora, strength * lora.alpha / len(lora.down)
        self.is_merged = is_merged
        self.weights: dict[tuple[torch.device, torch.dtype], tuple[Tensor, Any]] = {}

    def get_weights(self, module: Module, features: Tensor) -> tuple[Tensor, Any]:
        """Return the merged weight and the bias, or the down and the scaled up matrix."""
        if (key := (features.device, features.dtype)) not in self.weights:
            with pause_allocation_recorder():
                down, up = self.lora.down.to(features), self.lora.up.to(features.device)
                up = (up.float() * self.scale).to(features)
                self.weights[key] = merge_lora(module, down, up) if self.is_merged else (down, up)
        return self.weights[key]

    def add_output(self, module: Any, features: Tensor, output: Tensor) -> Tensor:
        features = features.to(output.dtype)
        down, up = self.get_weights(module, features)
        if down.ndim == 4:
            hidden = conv2d(features, down, stride=module.stride, padding=module.padding)
            return output.add_(conv2d(hidden, up))
        # In place, which avoids a temporary of the output's size.
        hidden = linear(features, down).reshape(-1, len(down))
        return output.reshape(-1, len(up)).addmm_(hidden, up.T).view(output.shape)


def merge_lora(module: Module, down: Tensor, up: Tensor) -> tuple[Tensor, Tensor | None]:
    """Return copies, because ComfyUI may cast into a buffer that it reuses."""
    state = weight, bias, _ = comfy.ops.cast_bias_weight(module, down, offloadable=True)
    try:
        return weight.addmm(up, down), None if bias is None else bias.clone()
    finally:
        comfy.ops.uncast_bias_weight(module, *state)


class LoraSwitch:
    """Close it at the end of the sampling run, because model clones use the same modules."""

    def __init__(self, patcher: Any = None, latent_shape: Sequence[int] = ()) -> None:
        """Without ComfyUI's `patcher`, which reports the memory, nothing is merged."""
        self.patcher, self.latent_shape = patcher, latent_shape
        self.cleanup = ExitStack()
        self.layers: dict[tuple[LoadedAdapter, Module], dict[Module, LoraLayer]] = {}
        """By adapter and model, of which there is one per GPU."""
        self.active_layers: dict[Module, dict[Module, LoraLayer]] = {}
        """By model."""
        self.overridden_modules: set[Module] = set()
        self.hooked_modules: set[Module] = set()

    def run_layer(self, model: Module, module: Module, features: Tensor) -> Tensor:
        if (layer := self.active_layers[model].get(module)) and layer.is_merged:
            return linear(features, *layer.get_weights(module, features))
        return type(module).forward(module, features)

    def run_hook(self, model: Module, module: Module, inputs: Any, output: Tensor) -> Tensor:
        layer = self.active_layers[model].get(module)
        if layer is None or layer.is_merged:
            return output
        return layer.add_output(module, inputs[0], output)

    def select_merged_modules(
        self, modules: list[Any], model: Any, device: torch.device
    ) -> set[Module]:
        # Hook LoRAs modify the base weights between passes.
        if self.patcher is None or self.patcher.hook_patches:
            return set()
        merged = {item for item in modules if item in self.overridden_modules or is_mergeable(item)}
        element_bytes = (model.manual_cast_dtype or model.get_dtype()).itemsize
        byte_count = element_bytes * sum(item.weight.numel() for item in merged)
        spare_bytes = get_spare_bytes(self.patcher, self.latent_shape, device)
        return merged if byte_count <= SPARE_MEMORY_FRACTION * spare_bytes else set()

    def install_layers(
        self, adapter: LoadedAdapter, model: Any, device: torch.device
    ) -> dict[Module, LoraLayer]:
        loras = {model.get_submodule(name): lora for name, lora in adapter.layers.items()}
        merged = self.select_merged_modules([*loras], model, device)
        self.active_layers.setdefault(model, {})
        for module in merged - self.overridden_modules:
            module.forward = partial(self.run_layer, model, module)
            self.overridden_modules.add(module)
            self.cleanup.callback(delattr, module, "forward")
        for module in loras.keys() - merged - self.hooked_modules:
            self.cleanup.enter_context(module.register_forward_hook(partial(self.run_hook, model)))
            self.hooked_modules.add(module)
        return {
            module: LoraLayer(lora, adapter.strength, is_merged=module in merged)
            for module, lora in loras.items()
        }

    @contextmanager
    def activate_adapter(
        self, adapter: LoadedAdapter, model: Any, device: torch.device
    ) -> Iterator[None]:
        if (adapter, model) not in self.layers:
            self.layers[adapter, model] = self.install_layers(adapter, model, device)
        self.active_layers[model] = self.layers[adapter, model]
        try:
            yield
        finally:
            self.active_layers[model] = {}

    def wrap_apply_model(
        self, adapter: LoadedAdapter, executor: Any, x: Tensor, *args: Any, **kwargs: Any
    ) -> Tensor:
        with self.activate_adapter(adapter, executor.class_obj, x.device):
            return executor(x, *args, **kwargs)

    def close(self) -> None:
        self.cleanup.close()
        self.layers.clear()
