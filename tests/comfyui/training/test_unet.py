"""The code paths of small GPUs, forced on the miniature."""

import shutil

import pytest
import torch
from ultrastyle.comfyui.training.denoiser import SDXLDenoiser
from ultrastyle.comfyui.training.unet import MemoryPolicy, WeightCast
from ultrastyle.config import SPA, SSE, TrainingConfig, build_adapter_config
from ultrastyle.miniature.networks import (
    UNET_CONFIG,
    build_model,
    create_model_patcher,
    init_weights,
    load_model,
)
from ultrastyle.tests.assertions import assert_latents_close, have_equal_weights
from ultrastyle.training.dataset import EncodedImage
from ultrastyle.training.memory import MemoryPlan
from ultrastyle.training.trainer import AdapterTrainer

GET_TRAINING_DTYPE = "ultrastyle.comfyui.training.denoiser.get_training_dtype"


def test_checkpointing_and_offloading_give_the_same_adapters(
    trainer_outputs, lora_directory, train, monkeypatch
):
    plan = MemoryPlan(uncheckpointed_block_count=1, resident_bytes=0)
    monkeypatch.setattr("ultrastyle.comfyui.training.unet.plan_memory", lambda *_: plan)
    assert all(map(have_equal_weights, train()[:2], trainer_outputs[:2]))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("role", [SPA, SSE], ids=str)
def test_half_precision_gradients_equal_fp32_gradients_within_rounding(
    model, clip, content_latent, monkeypatch, dtype, role
):
    """Weights are no oracle: Adam's first updates are the signs of even negligible gradients."""
    config = build_adapter_config(role, TrainingConfig(resolution=96, rank=4, convolutions=True), 0)
    images = [EncodedImage(model.model.process_latent_in(content_latent))]

    def compute_gradients(training_dtype):
        monkeypatch.setattr(GET_TRAINING_DTYPE, lambda _: training_dtype)
        denoiser = SDXLDenoiser(model, clip, {config: 144}, MemoryPolicy(always_checkpoint=False))
        trainer, gradients = AdapterTrainer(denoiser, config, images), []
        for _ in range(9):
            *_, gradient = trainer.run_pass(trainer.lora, trainer.batch_sampler.sample_batch(0))
            gradients.append(gradient.float() / trainer.lora.scaler.get_scale())
        return torch.stack(gradients)

    actual, expected = map(compute_gradients, (dtype, torch.float32))
    errors = (actual - expected).norm(dim=1) / expected.norm(dim=1)
    # About 256 sequential operators each add an independent relative error below eps. The median,
    # because the miniature's gradient is ill-conditioned for a few samples, even in fp32.
    assert errors.median() < 256**0.5 * torch.finfo(dtype).eps


def test_fp8_weights_train_like_their_dequantized_values(trainer_outputs, lora_directory, train):
    fp8_model, rounded_model = load_model(), load_model()
    fp8_model.model.diffusion_model.to(torch.float8_e4m3fn)
    rounded_model.model.diffusion_model.to(torch.float8_e4m3fn).float()
    actual = train(model=fp8_model)[:2]
    shutil.rmtree(lora_directory / "ultrastyle")
    assert all(map(have_equal_weights, actual, train(model=rounded_model)[:2]))
    assert [item.name for item in actual] == [item.name for item in trainer_outputs[:2]]


def test_a_unet_without_a_middle_block_trains_and_samples(
    lora_directory, train, standard_nodes, sample, sample_merged
):
    """The block layout of KOALA-700M."""
    layout = {
        "num_res_blocks": [1, 1, 1],
        "transformer_depth": [0, 1, 2],
        "transformer_depth_middle": -2,
        "transformer_depth_output": [0, 0, 1, 1, 2, 2],
    }
    model = create_model_patcher(build_model(UNET_CONFIG | layout))
    init_weights(model.model.diffusion_model)
    outputs = train({"always_checkpoint": True, "spa_steps": 2, "sse_steps": 2}, model=model)
    for role, adapter in outputs.adapters.items():
        patched = standard_nodes.load_adapters({role: adapter}, model)
        assert_latents_close(sample(patched, "KSampler"), sample_merged(model, adapter))


def test_no_weight_is_cast_before_the_first_pass(clip, content_latent, monkeypatch):
    casts, config = [], build_adapter_config(SSE, TrainingConfig(convolutions=True), 0)
    monkeypatch.setattr(WeightCast, "forward", lambda _, weight: casts.append(0) or weight.float())
    model = load_model(torch.float8_e4m3fn, torch.float32)
    denoiser = SDXLDenoiser(model, clip, {config: 144}, MemoryPolicy(always_checkpoint=False))
    AdapterTrainer(denoiser, config, [EncodedImage(content_latent)])
    assert not casts
    assert denoiser.network.out[2].weight.dtype == torch.float32
