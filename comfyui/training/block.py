"""The forward and backward passes of ComfyUI's frozen `BasicTransformerBlock`."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Parameter
from torch.nn.functional import linear
from torch.nn.utils.parametrize import is_parametrized

from ...training.layers import (
    AttentionFunction,
    LinearWeights,
    NormWeights,
    run_attention,
    run_geglu,
    run_layer_norm,
    run_linear,
)
from ...training.stacked_lora import LoraViews

# Maps the output's gradient to those of the tokens and of the prompt's K and V.
BlockBackward = Callable[[Tensor], tuple[Tensor, Tensor, Tensor]]
NO_LORAS = [(), (), (), ()]


class BlockInputs(NamedTuple):
    tokens: Tensor
    prompt_heads: Sequence[Tensor]
    """K and V, at batch size 1."""
    loras: Sequence[Sequence[LoraViews]]
    """Per adapter, of self-attention's QKV and output, and of cross-attention's Q and output."""
    batch_size: int
    compute_attention: AttentionFunction


class FusedBlock:
    """Construct it on the meta device, before peft injects its layers.

    It adds the parameter `attn1.qkv_weight` for the caller to load: Q, K and V as one product.
    """

    def __init__(self, block: Any) -> None:
        self.module, first, second = block, block.attn1, block.attn2
        first.qkv_weight = Parameter(first.to_q.weight.repeat(3, 1), requires_grad=False)
        self.head_size = block.n_heads, block.d_head
        self.prompt_layers = second.to_k, second.to_v
        feed_forward = block.ff.net[0].proj, block.ff.net[2]
        self.linears = first.to_out[0], second.to_q, second.to_out[0], *feed_forward
        self.is_checkpointed = False
        self.weights: tuple[list[NormWeights], list[LinearWeights]] | None = None

    def load_weights(self) -> tuple[list[NormWeights], list[LinearWeights]]:
        """Offloaded and narrower weights are copied in each call."""
        if self.weights:
            return self.weights
        block = self.module
        norms = block.norm1, block.norm2, block.norm3
        pairs = (block.attn1.qkv_weight, None), *((item.weight, item.bias) for item in self.linears)
        weights = (
            [
                NormWeights(item.normalized_shape, item.weight, item.bias, item.eps)
                for item in norms
            ],
            [LinearWeights(weight, weight.t(), bias) for weight, bias in pairs],
        )
        if not any(map(is_parametrized, (block.attn1, *norms, *self.linears))):
            self.weights = weights
        return weights

    def project_prompt(self, context: Tensor) -> Tensor:
        """Return the base model's K and V, [2, tokens, channels]."""
        return torch.stack([linear(context[0], layer.weight) for layer in self.prompt_layers])

    def run_forward(
        self, inputs: BlockInputs, needs_backward: bool
    ) -> tuple[Callable[[], Tensor], BlockBackward]:
        """The output is returned as a function, because a recomputation does not need it."""
        tokens, prompt_heads, adapters, batch_size, compute_attention = inputs
        loras = [*zip(*adapters, strict=True)] if adapters else NO_LORAS
        norms, (qkv, self_output, query, cross_output, expansion, contraction) = self.load_weights()

        features, norm1_backward = run_layer_norm(norms[0], tokens)
        features, qkv_backward = run_linear(qkv, features, loras[0])
        heads = features.view(batch_size, -1, 3, *self.head_size).permute(2, 0, 3, 1, 4).unbind()
        features, self_backward = run_attention(compute_attention, heads, needs_backward)
        features, self_output_backward = run_linear(self_output, features, loras[1])
        tokens = features.add_(tokens)

        features, norm2_backward = run_layer_norm(norms[1], tokens)
        features, query_backward = run_linear(query, features, loras[2])
        # The samples have one prompt, so their queries are one sequence.
        heads = features.view(1, -1, *self.head_size).transpose(1, 2), *prompt_heads
        features, cross_backward = run_attention(compute_attention, heads, needs_backward)
        features, cross_output_backward = run_linear(cross_output, features, loras[3])
        tokens = features.add_(tokens)

        features, norm3_backward = run_layer_norm(norms[2], tokens)
        features, expansion_backward = run_linear(expansion, features)
        features, geglu_backward = run_geglu(features)

        def backward(gradient: Tensor) -> tuple[Tensor, Tensor, Tensor]:
            branch = expansion_backward(geglu_backward(gradient.mm(contraction.weight)))
            gradient = norm3_backward(branch).add_(gradient)

            branch, key_gradient, value_gradient = cross_backward(cross_output_backward(gradient))
            branch = query_backward(branch.transpose(1, 2).reshape_as(gradient))
            gradient = norm2_backward(branch).add_(gradient)

            parts = [item.transpose(1, 2) for item in self_backward(self_output_backward(gradient))]
            branch = qkv_backward(torch.cat(parts, dim=2).view(gradient.shape[0], -1))
            return norm1_backward(branch).add_(gradient), key_gradient, value_gradient

        return lambda: run_linear(contraction, features)[0].add_(tokens), backward

    def __call__(self, inputs: BlockInputs, needs_backward: bool) -> tuple[Tensor, BlockBackward]:
        saves_activations = needs_backward and not self.is_checkpointed
        compute_output, backward = self.run_forward(inputs, saves_activations)
        if saves_activations:
            return compute_output(), backward
        return compute_output(), lambda gradient: self.run_forward(inputs, True)[1](gradient)
