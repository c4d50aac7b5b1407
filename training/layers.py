"""A transformer block's frozen layers, each of which returns its output and its backward pass.

Autograd would record a node for every view, and sum the gradients with separate operators. Call
these without gradient mode. Tokens are [batch × tokens, channels], and heads are
[batch, heads, tokens, head width].
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import gelu

from .stacked_lora import LoraStack, LoraViews

AttentionFunction = Callable[[Tensor, Tensor, Tensor], Tensor]
# Maps the output's gradient to the input's, or to those of Q, K and V.
Backward = Callable[[Tensor], Tensor]
AttentionBackward = Callable[[Tensor], Sequence[Tensor]]
# Takes the gradient of each block's heads. A prompt has none.
PromptBackward = Callable[[Sequence[Tensor]], None]

LAYER_NORM_BACKWARD = torch.ops.aten.native_layer_norm_backward.default
GELU_BACKWARD = torch.ops.aten.gelu_backward.grad_input
# The prefix of the autograd nodes of torch's fused attention kernels.
FUSED_NODE_PREFIX = "ScaledDotProduct"


class LinearWeights(NamedTuple):
    weight: Tensor
    transposed_weight: Tensor
    bias: Tensor | None


class NormWeights(NamedTuple):
    shape: Sequence[int]
    weight: Tensor
    bias: Tensor
    eps: float


def run_linear(
    layer: LinearWeights, features: Tensor, loras: Sequence[LoraViews] = ()
) -> tuple[Tensor, Backward]:
    """The backward pass overwrites the gradients of `loras`."""
    weight, transposed, bias = layer
    output = features.mm(transposed) if bias is None else bias.addmm(features, transposed)
    saved = []
    for lora in loras:
        hidden = features.mm(lora.transposed_down)
        output.addmm_(hidden, lora.transposed_up)
        saved.append((lora, features, hidden))

    def backward(gradient: Tensor) -> Tensor:
        input_gradient = gradient.mm(weight)
        for lora, inputs, hidden in saved:
            hidden_gradient = gradient.mm(lora.up)
            torch.mm(hidden_gradient.t(), inputs, out=lora.down_gradient)
            torch.mm(gradient.t(), hidden, out=lora.up_gradient)
            input_gradient.addmm_(hidden_gradient, lora.down)
        return input_gradient

    return output, backward


def run_prompt_loras(
    loras: Sequence[LoraStack], context: Tensor, output: Tensor
) -> tuple[Tensor, PromptBackward]:
    """Add to `output`, the base model's K or V of all the blocks: [blocks, tokens, channels]."""
    features, hiddens = context.expand(len(output), -1, -1), []
    for lora in loras:
        hiddens.append(features.bmm(lora.down.mT))
        output = output.baddbmm(hiddens[-1], lora.up.mT)

    def backward(head_gradients: Sequence[Tensor]) -> None:
        for lora, hidden in zip(loras, hiddens, strict=True):
            gradient = torch.cat([item.transpose(1, 2) for item in head_gradients]).flatten(2)
            lora.down_gradient.copy_(gradient.bmm(lora.up).mT.bmm(features))
            lora.up_gradient.copy_(gradient.mT.bmm(hidden))

    return output, backward


def run_layer_norm(layer: NormWeights, tokens: Tensor) -> tuple[Tensor, Backward]:
    output, mean, inverse_std = torch.native_layer_norm(tokens, *layer)
    inputs = tokens, layer.shape, mean, inverse_std, layer.weight, None, (True, False, False)
    return output, lambda gradient: LAYER_NORM_BACKWARD(gradient, *inputs)[0]


def run_geglu(features: Tensor) -> tuple[Tensor, Backward]:
    """The backward pass overwrites `features`, the block's largest tensor, with its gradient."""
    values, gates = features.chunk(2, dim=1)
    activations = gelu(gates)

    def backward(gradient: Tensor) -> Tensor:
        GELU_BACKWARD(values.mul_(gradient), gates, grad_input=gates)
        torch.mul(gradient, activations, out=values)
        return features

    return values * activations, backward


def run_attention(
    compute_attention: AttentionFunction, heads: Sequence[Tensor], needs_backward: bool
) -> tuple[Tensor, AttentionBackward]:
    """Map the heads of Q, K and V to tokens. This uses autograd, as the kernel varies by device."""
    with torch.set_grad_enabled(needs_backward):
        output = compute_attention(*[item.requires_grad_() for item in heads])
    batch_size, head_count, token_count, head_width = output.shape

    def backward(gradient: Tensor) -> Sequence[Tensor]:
        gradient = gradient.view(batch_size, token_count, head_count, head_width).transpose(1, 2)
        # A fused kernel is one node. Calling it avoids a nested run of the autograd engine.
        if type(output.grad_fn).__name__.startswith(FUSED_NODE_PREFIX):
            return output.grad_fn(gradient)[:3]  # type: ignore[misc, operator]
        return torch.autograd.grad(output, heads, gradient)

    return output.transpose(1, 2).reshape(batch_size * token_count, -1), backward
