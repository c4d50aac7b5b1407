"""Assertions and probes for latents, adapters and memory."""

import gc

import torch
from comfy.ldm.modules.diffusionmodules.openaimodel import UNetModel

# On a GPU, ComfyUI computes in TF32 or half precision and with nondeterministic kernels.
TOLERANCE = 2e-2 if torch.cuda.is_available() else 1e-3
LEFT_HALF = (torch.arange(96) < 48).expand(1, 96, 96).float()


def assert_latents_close(actual, expected):
    assert (actual - expected).abs().max() < TOLERANCE * expected.std()


def assert_latents_differ(actual, control):
    """A control for `assert_latents_close`: the feature under test must have an effect."""
    assert (actual - control).abs().max() > 0.05 * control.std()


def flatten_weights(adapter):
    layers = sorted(adapter.layers.items())
    return torch.cat([weight.float().flatten() for _, lora in layers for weight in lora[:2]])


def have_equal_weights(first, second):
    return first.layers.keys() == second.layers.keys() and torch.equal(
        flatten_weights(first), flatten_weights(second)
    )


def restore_builtin_blocks(unet):
    """The oracle for a training pass: ComfyUI's and peft's forward methods, not checkpointed."""
    for module in unet.modules():
        vars(module).pop("forward", None)


def list_filenames(directory):
    return sorted(path.name for path in directory.rglob("*") if path.is_file())


def count_live_unets():
    gc.collect()
    return sum(type(item) is UNetModel for item in gc.get_objects())
