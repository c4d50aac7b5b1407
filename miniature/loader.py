"""The node that loads the miniature. Only the `ultrastyle` command and the tests register it."""

import logging

from comfy_api.latest import ComfyExtension, io

from ..nodes.inputs import CATEGORY, OPTIONS_TYPE
from .networks import build_clip, load_model, load_vae
from .preset import MINIATURE_PRESET

DESCRIPTION = (
    "A 7-million-parameter substitute for SDXL that runs on a CPU. It shows that the method works, "
    "not what SDXL's images look like, and it does not understand prompts."
)


class LoadMiniature(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="UltraStyleLoadMiniature",
            display_name="UltraStyle Load Miniature",
            category=CATEGORY,
            description=DESCRIPTION,
            inputs=[],
            outputs=[
                io.Model.Output(tooltip="The miniature UNet."),
                io.Clip.Output(tooltip="Its text encoders."),
                io.Vae.Output(tooltip="The real SDXL VAE."),
                OPTIONS_TYPE.Output(
                    display_name="options", tooltip="Its settings, for the trainer."
                ),
            ],
        )

    @classmethod
    def execute(cls) -> io.NodeOutput:
        logging.warning("Using the miniature. %s", DESCRIPTION)
        return io.NodeOutput(load_model(), build_clip(), load_vae(), MINIATURE_PRESET)


class MiniatureExtension(ComfyExtension):
    async def get_node_list(self) -> list[type[io.ComfyNode]]:
        return [LoadMiniature]


def comfy_entrypoint() -> ComfyExtension:
    return MiniatureExtension()
