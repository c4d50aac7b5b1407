"""The usual SDXL LoRA training step: diffusers' UNet, peft's layers and AdamW."""

from typing import Any

import comfy.utils
import torch
from torch import Tensor
from torch.nn.functional import mse_loss

from ...comfyui.training.unet import get_training_dtype
from ...config import AdapterConfig
from ...errors import UltraStyleError
from ...training.lora import MAX_GRADIENT_NORM


def map_module_names(unet_config: dict[str, Any]) -> dict[str, str]:
    """Return ComfyUI's name by diffusers' name, for the modules that have a weight."""
    keys = comfy.utils.unet_to_diffusers(unet_config).items()
    return {
        key.removesuffix(".weight"): name.removesuffix(".weight")
        for key, name in keys
        if key.endswith(".weight")
    }


def create_diffusers_unet(unet_config: dict[str, Any]) -> Any:
    """Return a frozen UNet with random weights, in the layout of ComfyUI's SDXL `unet_config`."""
    try:
        from diffusers import UNet2DConditionModel
    except ImportError as error:
        raise UltraStyleError(
            'The benchmark compares with diffusers. Install it: pip install ".[bench]"'
        ) from error
    widths = [unet_config["model_channels"] * factor for factor in unet_config["channel_mult"]]
    network_class: Any = UNet2DConditionModel
    return network_class(
        block_out_channels=widths,
        down_block_types=["DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"],
        up_block_types=["CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"],
        transformer_layers_per_block=[1, 2, 10],
        # Despite its name, this is the number of heads.
        attention_head_dim=[max(width // unet_config["num_head_channels"], 1) for width in widths],
        cross_attention_dim=unet_config["context_dim"],
        use_linear_projection=True,
        addition_embed_type="text_time",
        addition_time_embed_dim=256,
        projection_class_embeddings_input_dim=unet_config["adm_in_channels"],
    ).requires_grad_(False)


class DiffusersTrainer:
    """Trains the layers of `config` at its rank, with the noise loss alone.

    Everything is in our compute dtype, which is faster than autocast over fp32 LoRA weights.
    """

    def __init__(self, model: Any, config: AdapterConfig, context: Tensor, pooled: Tensor) -> None:
        from peft import LoraConfig

        device, unet_config = model.load_device, model.model.model_config.unet_config
        with torch.device(device):
            self.unet = create_diffusers_unet(unet_config).type(get_training_dtype(device))
        self.context, self.pooled = (
            tensor.to(device, self.unet.dtype, copy=True) for tensor in (context, pooled)
        )
        names = map_module_names(unet_config)
        pattern = "|".join(key for key, name in names.items() if config.is_target_module(name))
        self.unet.add_adapter(
            LoraConfig(r=config.rank, lora_alpha=config.rank, target_modules=pattern)
        )
        self.parameters = [weight for weight in self.unet.parameters() if weight.requires_grad]
        self.optimizer = torch.optim.AdamW(self.parameters, config.learning_rate, fused=True)

    def train_step(self, latent: Tensor) -> None:
        """`latent` is a batch on the device."""
        size, noise = len(latent), torch.randn_like(latent)
        [output] = self.unet(
            (latent + noise).to(self.context),
            torch.randint(1000, (size,), device=latent.device),
            self.context.expand(size, -1, -1),
            added_cond_kwargs={
                "text_embeds": self.pooled.expand(size, -1),
                "time_ids": latent.new_zeros(size, 6),
            },
            return_dict=False,
        )
        mse_loss(output.float(), noise).backward()
        torch.nn.utils.clip_grad_norm_(self.parameters, MAX_GRADIENT_NORM, foreach=True)
        self.optimizer.step()
        self.optimizer.zero_grad()
