"""The fused transformer block, against ComfyUI's block with peft's layers under autograd."""

import pytest
import torch
from ultrastyle.comfyui.training.denoiser import SDXLDenoiser
from ultrastyle.comfyui.training.unet import MemoryPolicy
from ultrastyle.config import SPA, SSE, TrainingConfig, build_adapter_config
from ultrastyle.tests.assertions import restore_builtin_blocks
from ultrastyle.training.dataset import EncodedImage
from ultrastyle.training.step import NetworkInputs
from ultrastyle.training.trainer import AdapterTrainer, set_active_adapters


@pytest.mark.parametrize("always_checkpoint", [False, True])
@pytest.mark.parametrize("batch_size", [1, 2])
@pytest.mark.parametrize(
    ("active", "trainable"),
    [([SPA], [SPA]), ([SSE], [SSE]), ([SPA, SSE], [SSE]), ([SPA, SSE], [SPA, SSE])],
    ids=["SPA", "SSE", "coupled", "joint"],
)
def test_output_and_gradients_equal_the_builtin_blocks(
    model, clip, monkeypatch, active, trainable, batch_size, always_checkpoint
):
    monkeypatch.setattr(
        "ultrastyle.comfyui.training.denoiser.get_training_dtype", lambda _: torch.float32
    )
    generator = torch.Generator().manual_seed(0)
    options = TrainingConfig(resolution=96, rank=3, convolutions=True)
    configs = [build_adapter_config(role, options, 0) for role in (SPA, SSE)]
    denoiser = SDXLDenoiser(
        model, clip, dict.fromkeys(configs, 96), MemoryPolicy(always_checkpoint)
    )
    images = [EncodedImage(torch.zeros(1, 4, 8, 12))]
    trainers = {config.role: AdapterTrainer(denoiser, config, images) for config in configs}

    def sample_normal(*shape):
        return torch.randn(shape, generator=generator).to(denoiser.device)

    for trainer in trainers.values():
        weights = trainer.lora.compute_weights
        weights.copy_(0.03 * sample_normal(len(weights)))
    set_active_adapters(trainers, active, trainable)
    samples = [trainers[SPA].batch_sampler.sample_item(0).inputs for _ in range(batch_size)]
    latent, direction = sample_normal(2, batch_size, 4, 8, 12)
    inputs = NetworkInputs(*map(torch.cat, zip(*samples, strict=True)))._replace(latent=latent)

    def run_passes():
        gradients = []
        for role in trainable:
            output = denoiser.predict_denoised(SPA, inputs)
            gradients.append(
                trainers[role].lora.compute_gradient((output * direction).sum()).clone()
            )
        return output.detach(), *gradients

    # The second pass reads the cached K and V of the prompt.
    results = run_passes(), run_passes()
    restore_builtin_blocks(denoiser.network)
    denoiser.contexts[SPA] = denoiser.contexts[SPA].expand(batch_size, -1, -1)
    for trainer in trainers.values():
        for layer in trainer.lora.layers.values():
            layer.set_adapter([role.name for role in active])
    expected_results = run_passes()
    for result in results:
        for actual, expected in zip(result, expected_results, strict=True):
            assert actual.dist(expected) < 1e-3 * expected.norm()
