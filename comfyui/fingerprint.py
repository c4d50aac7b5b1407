"""Model hashes and LoRA magnitudes for the adapter cache key, independent of device and dtype."""

import hashlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from ..lora.cache_key import hash_json
from ..lora.signature import PatchMagnitudes
from .bypass_lora import convert_bypass_loras

# A fine-tune or merge flips signs throughout every tensor, so a prefix identifies it.
SAMPLED_ELEMENT_COUNT = 4096


def sample_elements(tensor: Tensor) -> Tensor:
    return tensor.detach().flatten()[:SAMPLED_ELEMENT_COUNT].cpu().float()


def get_sign_bytes(tensor: Tensor) -> bytes:
    """Signs are invariant under the casts to fp16, bf16 and fp8 that depend on the GPU."""
    return sample_elements(tensor).signbit().numpy().tobytes()


def iter_patch_bytes(patch: Any) -> Iterator[bytes]:
    """Traverse a value of `get_key_patches`: a weight, then the LoRAs and merges applied to it."""
    if isinstance(patch, Tensor):
        yield get_sign_bytes(patch)
    elif isinstance(patch, list | tuple):
        for item in patch:
            yield from iter_patch_bytes(item)
    elif isinstance(patch, int | float):
        yield repr(float(patch)).encode()
    elif hasattr(patch, "weights"):
        yield from iter_patch_bytes(patch.weights)


def iter_patch_magnitudes(patch: Any) -> Iterator[float]:
    if isinstance(patch, Tensor):
        yield float(sample_elements(patch).double().abs().mean())
    elif isinstance(patch, list | tuple):
        # A list is a merged model. Its first item is the weight, whose dtype depends on the GPU.
        for item in patch[1:] if isinstance(patch, list) else patch:
            yield from iter_patch_magnitudes(item)
    elif hasattr(patch, "weights"):
        yield from iter_patch_magnitudes(tuple(patch.weights))


def measure_patches(patcher: Any) -> PatchMagnitudes:
    patches = sorted(convert_bypass_loras(patcher).patches.items())
    return PatchMagnitudes(
        magnitude for _, items in patches for magnitude in iter_patch_magnitudes(tuple(items))
    )


def measure_models(model: Any, clip: Any) -> dict[str, PatchMagnitudes]:
    """The keys are those of `hash_models`."""
    return {"model": measure_patches(model), "clip": measure_patches(clip.patcher)}


def hash_weights(patcher: Any, key_substring: str) -> str:
    hasher = hashlib.sha256()
    for key, patches in sorted(convert_bypass_loras(patcher).get_key_patches().items()):
        if key_substring in key and key.endswith((".weight", ".bias")):
            for chunk in iter_patch_bytes(patches):
                hasher.update(chunk)
    return hasher.hexdigest()


def hash_noise_schedule(model: Any) -> str:
    """Hash the sigmas and the prediction type, which upstream nodes can replace."""
    sampling = model.get_model_object("model_sampling")
    sigmas = sampling.sigmas[::111].cpu().float()
    probe = sampling.calculate_denoised(torch.tensor(2.0), torch.tensor(3.0), torch.tensor(5.0))
    return hash_json([f"{value:.2e}" for value in [*sigmas.tolist(), float(probe)]])


def hash_models(model: Any, clip: Any, vae: Any) -> dict[str, str]:
    hashes = {
        "model": hash_weights(model, "diffusion_model."),
        "schedule": hash_noise_schedule(model),
        # Excludes clip_l's text_projection, which checkpoints lack and is left uninitialized.
        "clip": hash_json([hash_weights(clip.patcher, "text_model."), clip.layer_idx or -2]),
        "vae": hash_weights(vae.patcher, "encoder."),
    }
    # Omitted unless an upstream node replaced it, so that the other hashes stay as released.
    latent_format_class = type(model.get_model_object("latent_format"))
    if latent_format_class is not type(model.model.model_config.latent_format):
        hashes["latent_format"] = latent_format_class.__name__
    return hashes
