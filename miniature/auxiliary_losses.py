"""Two auxiliary objectives that let an adapter on the deepest level reproduce an image.

In SDXL that level determines the image's content. A small UNet trained only to denoise barely
uses it, and SPA then has no effect.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import mse_loss, one_hot

POSITION_LOSS_WEIGHT = 0.03


def create_position_targets(channel_count: int, side: int) -> Tensor:
    """Return a scaled one-hot encoding of each position, [channel_count, side, side]."""
    return 8.0 * one_hot(torch.arange(side**2), channel_count).T.view(channel_count, side, side)


class AuxiliaryLoss(torch.nn.Module):
    """Trains the encoder to output positions, and the decoder to decode the middle block."""

    def __init__(self, channel_count: int) -> None:
        super().__init__()
        self.encoder = torch.nn.Conv2d(4, channel_count, kernel_size=12, stride=4, padding=4)

    def forward(
        self, unet: Any, target_latent: Tensor, has_hint: Tensor, run_unet: Callable[[], Tensor]
    ) -> tuple[Tensor, Tensor]:
        """Return the output of `run_unet` and the position loss.

        For the samples in `has_hint`, the encoded target is added to the middle block's output.
        """
        hint = (3 * self.encoder(target_latent) * has_hint.view(-1, 1, 1, 1)).bfloat16()
        outputs: list[Tensor] = []
        with (
            unet.middle_block[-1].register_forward_hook(lambda *call: call[-1] + hint),
            unet.middle_block[-1].register_forward_hook(lambda *call: outputs.append(call[-1])),
            unet.input_blocks[-1][-1].register_forward_hook(lambda *call: outputs.append(call[-1])),
        ):
            prediction = run_unet()
        # The zero targets keep features and hints small enough for a LoRA to produce.
        features = torch.cat(outputs).float()
        targets = create_position_targets(*hint.shape[1:3]).expand_as(features)
        return prediction, POSITION_LOSS_WEIGHT * len(outputs) * mse_loss(features, targets)
