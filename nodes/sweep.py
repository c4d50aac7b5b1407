"""The Sweep node."""

from typing import Any

import nodes
import torch
from comfy_api.latest import io

from ..config import BLEND_MODES
from ..errors import UltraStyleError
from ..ops.image import get_image_size, pil_to_tensor, scale_to_max_side, tensor_to_pil
from ..ops.plots import make_image_grid
from ..sampling.keyframes import parse_lambda_values
from .inputs import CATEGORY, create_combo_input, get_ksampler_inputs
from .sampler import create_color_input, create_detail_size_input, run_ksampler

MAX_VALUE_COUNT = 21
MIN_TILE_SIDE, MAX_TILE_SIDE = 192, 640


class Sweep(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="UltraStyleSweep",
            display_name="UltraStyle Sweep",
            category=CATEGORY,
            description="Samples one image at several λ, into a labeled grid to pick from.",
            inputs=[
                *get_ksampler_inputs(),
                io.Vae.Input("vae", tooltip="The checkpoint's VAE."),
                io.String.Input(
                    "lambda_values", default="0, 0.25, 0.5, 0.75, 1", tooltip="A column for each λ."
                ),
                create_combo_input(
                    "blend", [*BLEND_MODES, "both"], "both gives a row for each blend."
                ),
                create_detail_size_input(),
                create_color_input(optional=False),
            ],
            outputs=[
                io.Image.Output(display_name="grid", tooltip="The labeled grid."),
                io.Image.Output(
                    display_name="pictures", tooltip="The grid's images at full size, row by row."
                ),
            ],
        )

    @classmethod
    def execute(cls, vae: Any, lambda_values: str, blend: str, **inputs: Any) -> io.NodeOutput:
        values = list(dict.fromkeys(parse_lambda_values(lambda_values)))
        if len(values) > MAX_VALUE_COUNT:
            raise UltraStyleError(
                f"lambda_values has {len(values)} values; the limit is {MAX_VALUE_COUNT}. "
                "Remove some."
            )
        if (batch_size := len(inputs["latent_image"]["samples"])) > 1:
            raise UltraStyleError(
                f"latent_image is a batch of {batch_size}; expected one latent. Select one with "
                "the Latent From Batch node."
            )
        modes = BLEND_MODES if blend == "both" else [blend]
        # The blends are identical at λ 0.
        key_rows = [
            {f"{mode}, lambda {value:g}": (mode if value else modes[0], value) for value in values}
            for mode in modes
        ]
        latents = {
            (mode, value): run_ksampler(blend=mode, lambda_value=value, vae=vae, **inputs)
            for mode, value in dict.fromkeys(key for row in key_rows for key in row.values())
        }
        # After all the sampling, because on a small GPU the VAE unloads the UNet.
        decoded = {key: nodes.VAEDecode().decode(vae, item)[0] for key, item in latents.items()}
        rows = [{label: decoded[key] for label, key in row.items()} for row in key_rows]
        images = torch.cat([image for row in rows for image in row.values()])
        size = get_image_size(images)
        tile_size = scale_to_max_side(*size, min(MAX_TILE_SIDE, max(*size, MIN_TILE_SIDE)))
        tiles = [{label: tensor_to_pil(image) for label, image in row.items()} for row in rows]
        grid = make_image_grid(f"Seed {inputs['seed']}", tiles, tile_size[::-1])
        return io.NodeOutput(pil_to_tensor(grid), images)
