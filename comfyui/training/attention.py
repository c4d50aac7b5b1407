"""Attention for training: differentiable, with memory linear in the token count on any device.

ComfyUI's backends are not used, because SageAttention has no gradient. Tensors are
[batch, heads, tokens, head width].
"""

from typing import Any

import torch
from torch import Tensor
from torch.autograd.graph import saved_tensors_hooks
from torch.nn.functional import scaled_dot_product_attention
from torch.utils.checkpoint import checkpoint

from ...training.layers import AttentionFunction

# The queries per chunk in self-attention. Cross-attention has fewer keys, and so larger chunks.
QUERY_CHUNK_SIZE = 512
# SDXL's head width, on which the choice of kernel depends.
HEAD_WIDTH = 64
PROBE_TOKEN_COUNT = 128


def has_fused_attention_backward(device: torch.device, dtype: torch.dtype) -> bool:
    """Return False if attention saves its score matrix for the backward pass.

    Observed, because it depends on the backend, the GPU and the torch build. It is False on MPS
    and on some ROCm GPUs.
    """
    shape = (1, 1, PROBE_TOKEN_COUNT, HEAD_WIDTH)
    tokens = torch.zeros(shape, device=device, dtype=dtype, requires_grad=True)
    saved_shapes: list[torch.Size] = []

    def record_shape(tensor: Tensor) -> Tensor:
        saved_shapes.append(tensor.shape[-2:])
        return tensor.detach()

    with torch.enable_grad(), saved_tensors_hooks(record_shape, lambda tensor: tensor):
        scaled_dot_product_attention(tokens, tokens, tokens)
    return (PROBE_TOKEN_COUNT, PROBE_TOKEN_COUNT) not in saved_shapes


def compute_chunked_attention(query: Tensor, key: Tensor, value: Tensor) -> Tensor:
    """Hold one chunk's scores at a time, and recompute them in the backward pass."""
    chunk_size = max(QUERY_CHUNK_SIZE * query.shape[2] // key.shape[2], 1)
    options: dict[str, Any] = {"use_reentrant": False, "preserve_rng_state": False}
    outputs = [
        checkpoint(scaled_dot_product_attention, chunk, key, value, **options)
        for chunk in query.split(chunk_size, dim=2)
    ]
    return torch.cat(outputs, dim=2)


def select_attention_function(device: torch.device, dtype: torch.dtype) -> AttentionFunction:
    is_fused = has_fused_attention_backward(device, dtype)
    return scaled_dot_product_attention if is_fused else compute_chunked_attention
