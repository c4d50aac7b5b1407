"""Results that outlast a node's run: encoded prompts and images, and inversions."""

import hashlib
import itertools
import uuid
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

T = TypeVar("T")

# About 50 images at 1024×1024. The latest entry is kept at any size.
MAX_BYTE_COUNT = 256 * 2**20
# Unlike `id`, a number here is never reused, and unlike a reference, it retains no model.
OBJECT_NUMBERS, NUMBER_COUNTER = WeakIdKeyDictionary(), itertools.count()


def hash_tensor(tensor: Tensor) -> Hashable:
    data = tensor.float().cpu().contiguous().numpy().data
    return tensor.shape, hashlib.sha256(data).digest()


def identify_value(value: Any) -> Hashable:
    """Return a key that compares containers and scalars by value, and objects by identity."""
    if value is None or isinstance(value, str | int | float | uuid.UUID):
        return value
    if isinstance(value, dict | list | tuple):
        items = value.items() if isinstance(value, dict) else value
        return tuple(map(identify_value, items))
    try:
        return OBJECT_NUMBERS.setdefault(value, ("object", next(NUMBER_COUNTER)))
    except TypeError:  # It supports no weak reference, so it matches nothing.
        return object()


def identify_model(model: Any) -> Hashable:
    """Return a key for the function that `model` computes. Attachments do not affect it."""
    # The sampler's functions apply to the predictions afterwards.
    options = {key: item for key, item in model.model_options.items() if "sampler_" not in key}
    return identify_value(
        [
            [model.model, model.patches_uuid, options, model.object_patches],
            [model.weight_wrapper_patches, model.injections, model.wrappers, model.forced_hooks],
        ]
    )


class LruCache:
    def __init__(self) -> None:
        self.entries: OrderedDict[Hashable, tuple[Any, int]] = OrderedDict()

    def get_value(self, key: Hashable) -> Any:
        if key not in self.entries:
            return None
        self.entries.move_to_end(key)
        return self.entries[key][0]

    def set_value(self, key: Hashable, value: Any) -> None:
        """`value` is on the CPU, and has the attribute `nbytes`."""
        self.entries[key] = value, value.nbytes
        byte_count = sum(size for _, size in self.entries.values())
        while len(self.entries) > 1 and byte_count > MAX_BYTE_COUNT:
            byte_count -= self.entries.popitem(last=False)[1][1]

    def get_or_compute(self, key: Hashable, compute_value: Callable[[], T]) -> T:
        if (value := self.get_value(key)) is None:
            self.set_value(key, value := compute_value())
        return value


CACHE = LruCache()
