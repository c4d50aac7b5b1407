"""Decides whether training in this ComfyUI can capture CUDA graphs."""

import comfy.model_management
import torch
from comfy.cli_args import args

from ...training.cuda_graph import GraphRunner, log_eager_fallback
from ..allocation import pause_allocation_recorder


def create_graph_runner(network: torch.nn.Module, device: torch.device) -> GraphRunner | None:
    """Return None, and log the reason, if `network` cannot be captured."""
    if device.type != "cuda" or not comfy.model_management.is_nvidia():
        log_eager_fallback(f"the device {device} is not an NVIDIA GPU")
    elif getattr(args, "disable_cuda_graphs", False):
        log_eager_fallback("ComfyUI was started with --disable-cuda-graphs")
    elif any(weight.is_cpu for weight in network.parameters()):
        log_eager_fallback("part of the UNet is offloaded, for lack of free VRAM")
    else:
        return GraphRunner(device, pause_allocation_recorder)
    return None
