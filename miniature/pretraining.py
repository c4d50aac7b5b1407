"""The miniature UNet's pretraining loop."""

import functools
import io
import logging
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
from safetensors.torch import load_file, save
from torch import Tensor
from torch.nn.functional import mse_loss

from ..files import write_atomically
from .auxiliary_losses import AuxiliaryLoss
from .dataset import BATCH_SIZE, download_images, encode_images, iter_batches
from .networks import WEIGHTS_PATH, build_model, init_weights

STEP_COUNT = 5400
HINTED_SAMPLE_COUNT = 6
SAVE_INTERVAL = 100


def compute_naive_attention(_default: Any, *args: Any, **_options: Any) -> Tensor:
    """At this size, in bf16 on a CPU, this trains faster than the fused kernel."""
    *inputs, head_count = args
    query, key, value = (item.unflatten(-1, (head_count, -1)).transpose(1, 2) for item in inputs)
    weights = (query * query.shape[-1] ** -0.5 @ key.mT).softmax(-1)
    return (weights @ value).transpose(1, 2).flatten(2)


def get_learning_rate(step: int) -> float:
    """Linear warmup, a constant phase, and linear decay to 0 over the second half."""
    return 2e-3 * min(step / 100, 1, 2 * (1 - step / STEP_COUNT))


def pretrain_unet(directory: Path) -> None:
    """Train, resuming from the checkpoint in `directory`, and save the weights there."""
    model = build_model()
    unet = model.diffusion_model
    init_weights(unet)
    for name, weight in unet.named_parameters():
        # Every residual block starts as the identity.
        if any(part in f".{name}" for part in (".out_layers.3.", ".proj_out.", ".out.2.")):
            weight.detach().zero_()

    latents_path, checkpoint_path = directory / "latents.safetensors", directory / "state.pt"
    if not latents_path.exists():
        download_images(directory / "images")
        write_atomically(latents_path, save(encode_images(directory / "images", model)))
    batches = iter_batches(load_file(latents_path), model)

    # Muon accepts only matrices, so it updates flattened views of the hidden convolutions.
    matrix_views = {
        weight: weight.detach().flatten(1)
        for name, weight in unet.named_parameters()
        if weight.ndim > 1 and min(weight.shape[:2]) > 4 and "label_emb" not in name
    }
    other_weights = [weight for weight in unet.parameters() if weight not in matrix_views]
    auxiliary_loss = AuxiliaryLoss(unet.middle_block[0].out_channels)
    optimizers = [
        torch.optim.Muon(
            [*matrix_views.values()], weight_decay=0.02, adjust_lr_fn="match_rms_adamw"
        ),
        torch.optim.AdamW(other_weights, betas=(0.9, 0.99), weight_decay=0, fused=True),
        torch.optim.AdamW(auxiliary_loss.parameters(), betas=(0.9, 0.99), weight_decay=0),
    ]
    completed_step_count = 0
    if checkpoint_path.exists():
        checkpoint = torch.load(checkpoint_path, weights_only=True)
        completed_step_count, unet_state, auxiliary_state, optimizer_states = checkpoint
        unet.load_state_dict(unet_state)
        auxiliary_loss.load_state_dict(auxiliary_state)
        for optimizer, state in zip(optimizers, optimizer_states, strict=True):
            optimizer.load_state_dict(state)

    options = {"optimized_attention_override": compute_naive_attention}
    has_hint = torch.arange(BATCH_SIZE) < HINTED_SAMPLE_COUNT
    losses = []
    for step in range(completed_step_count + 1, STEP_COUNT + 1):
        with torch.no_grad():
            latent, context, adm = next(batches)
        # Oversamples low noise, where texture forms, and high noise for the hinted samples.
        timestep = (torch.rand(BATCH_SIZE) ** 1.3 * 1000).long()
        timestep = torch.where(has_hint, 999 - timestep, timestep)
        sigma = model.model_sampling.sigmas[timestep].view(-1, 1, 1, 1)
        noise, scale = torch.randn_like(latent), (1 + sigma**2).rsqrt()
        inputs = ((latent + sigma * noise) * scale, timestep.float(), context, adm)
        run_unet = functools.partial(unet, *inputs, transformer_options=options)
        with torch.autocast("cpu", torch.bfloat16):
            prediction, position_loss = auxiliary_loss(unet, latent, has_hint, run_unet)
        loss = mse_loss(prediction.float(), (noise - sigma * latent) * scale)
        auxiliary_loss.zero_grad()
        unet.zero_grad()
        (loss + position_loss).backward()
        torch.nn.utils.clip_grad_norm_(unet.parameters(), 1.0)
        for weight, view in matrix_views.items():
            view.grad = weight.grad.flatten(1)
        for optimizer in optimizers:
            optimizer.param_groups[0]["lr"] = get_learning_rate(step)
            optimizer.step()

        losses.append(loss.item())
        if step % SAVE_INTERVAL == 0:
            logging.info("step %d of %d, loss %.4f", step, STEP_COUNT, fmean(losses))
            losses.clear()
            states, buffer = [optimizer.state_dict() for optimizer in optimizers], io.BytesIO()
            torch.save((step, unet.state_dict(), auxiliary_loss.state_dict(), states), buffer)
            write_atomically(checkpoint_path, buffer.getvalue())
            half_weights = {name: weight.half() for name, weight in unet.state_dict().items()}
            write_atomically(directory / WEIGHTS_PATH.name, save(half_weights))
