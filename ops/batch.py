"""Batch broadcasting: an input has either one item for the whole batch or one per item."""

from typing import Any

from torch import Tensor

from ..errors import UltraStyleError


def select_frames(items: Any, batch_size: int, name: str, frames: slice = slice(None)) -> Any:
    """Return `items[frames]`, or `items` itself if its single item applies to the whole batch."""
    if len(items) not in (1, batch_size):
        raise UltraStyleError(
            f"{name} has {len(items)} items for a batch of {batch_size}. Connect one for the "
            "whole batch, or one per image."
        )
    return items if len(items) == 1 else items[frames]


def select_batch_item(batch: Tensor, index: int) -> Tensor:
    """Return item `index` as a batch of one. A shorter batch repeats its last item."""
    return batch[min(index, len(batch) - 1)][None]
