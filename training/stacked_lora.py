"""One adapter's attention weights in a sequence of equal transformer blocks.

`TrainableLora` stores them at equal distances in one tensor, so one operator can cover all the
blocks. The adapter's alpha must equal its rank.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor


class LoraStack(NamedTuple):
    """Each is [blocks, ..., rows, columns]."""

    down: Tensor
    up: Tensor
    down_gradient: Tensor
    up_gradient: Tensor


class LoraViews(NamedTuple):
    """One block's matrices. The transposes are kept, because a view costs a dispatch too."""

    down: Tensor
    up: Tensor
    down_gradient: Tensor
    up_gradient: Tensor
    transposed_down: Tensor
    transposed_up: Tensor


def stack_views(views: Sequence[Tensor]) -> Tensor:
    """Like `torch.stack`, but returns a view. `views` must be equally spaced in one storage."""
    first = views[0].detach()
    spacing = (views[-1].storage_offset() - first.storage_offset()) // max(len(views) - 1, 1)
    return first.as_strided((len(views), *first.shape), (spacing, *first.stride()))


def stack_lora(layers: Sequence[torch.nn.Module], adapter_name: str) -> LoraStack:
    """`layers` are peft's, one per block."""
    down, up = (
        [layer.get_parameter(f"{matrix}.{adapter_name}.weight") for layer in layers]
        for matrix in ("lora_A", "lora_B")
    )
    groups: list[Any] = [down, up, [item.grad for item in down], [item.grad for item in up]]
    return LoraStack(*map(stack_views, groups))


def split_lora(stack: LoraStack) -> list[LoraViews]:
    return [LoraViews(*views) for views in zip(*stack, stack.down.mT, stack.up.mT, strict=True)]


class ConcatenatedLora:
    """The LoRAs of several layers with one input, as one LoRA with a block-diagonal up matrix."""

    def __init__(self, layers: Sequence[LoraStack]) -> None:
        self.source = LoraStack(
            *(stack_views(stacks).transpose(0, 1) for stacks in zip(*layers, strict=True))
        )
        depth, count, width, rank = self.source.up.shape
        down = self.source.down.new_zeros(2, *self.source.down.shape)
        up = self.source.up.new_zeros(2, depth, count, width, count, rank)
        diagonal = up.diagonal(dim1=2, dim2=4).movedim(-1, 2)
        self.copies = LoraStack(down[0], diagonal[0], down[1], diagonal[1])
        down, up = down.flatten(2, 3), up.view(2, depth, count * width, count * rank)
        self.stack = LoraStack(down[0], up[0], down[1], up[1])

    def load_weights(self) -> None:
        self.copies.down.copy_(self.source.down)
        self.copies.up.copy_(self.source.up)

    def store_gradients(self) -> None:
        self.source.down_gradient.copy_(self.copies.down_gradient)
        self.source.up_gradient.copy_(self.copies.up_gradient)
