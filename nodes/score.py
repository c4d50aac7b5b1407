"""The Score node."""

from statistics import fmean

from comfy_api.latest import io
from torch import Tensor

from ..comfyui.interrupt import iter_until_interrupt
from ..comfyui.progress import send_progress_text
from ..errors import UltraStyleError
from ..metrics.image import compute_batch_metrics
from ..metrics.perceptual import PerceptualMetrics
from .inputs import CATEGORY


class Score(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io.Schema(
            node_id="UltraStyleScore",
            display_name="UltraStyle Score",
            category=CATEGORY,
            description="Measures how close a result is to the content image and the style image.",
            is_output_node=True,
            inputs=[
                io.Image.Input("result", tooltip="A stylized image, or a batch of them."),
                io.Image.Input("content_image", tooltip="The content image."),
                io.Image.Input("style_image", tooltip="The style image."),
                io.Boolean.Input(
                    "learned_scores",
                    default=False,
                    tooltip="Adds DINO, CLIP, DreamSim and the Gram distance, which run on the "
                    "CPU and download their weights the first time.",
                ),
            ],
            outputs=[
                io.String.Output(display_name="report", tooltip="Every score of every result."),
                io.Float.Output(
                    display_name="layout",
                    tooltip="1 for the content image's outlines, 0 for an unrelated image. The "
                    "mean over a batch.",
                ),
                io.Float.Output(
                    display_name="style_distance",
                    tooltip="0 for the style image, 1 for the content image. The batch mean.",
                ),
            ],
        )

    @classmethod
    def execute(
        cls, result: Tensor, content_image: Tensor, style_image: Tensor, learned_scores: bool
    ) -> io.NodeOutput:
        for name, images in {"content_image": content_image, "style_image": style_image}.items():
            if len(images) > 1:
                raise UltraStyleError(
                    f"{name} is a batch of {len(images)}; expected one image. Select one with the "
                    "ImageFromBatch node."
                )
        perceptual = PerceptualMetrics() if learned_scores else None
        results = iter_until_interrupt(result.cpu().split(1))
        rows = compute_batch_metrics(results, content_image.cpu(), style_image.cpu(), perceptual)
        lines = [", ".join(f"{name} {value:.2f}" for name, value in row.items()) for row in rows]
        if perceptual:
            lines += [f"{name} is unavailable." for name in perceptual.unavailable_names]
        report = "\n".join(lines)
        send_progress_text(report)
        means = (fmean(row[name] for row in rows) for name in ("layout", "style distance"))
        return io.NodeOutput(report, *means, ui={"text": [report]})
