"""The part of a cache key that is compared with a tolerance, and so cannot be hashed."""

from base64 import b64decode, b64encode
from collections.abc import Iterable
from typing import Any

import numpy as np

from .serialization import PARSE_ERRORS
from .sketch import ImageSketch

# Relative. A cast to bf16 changes a value by at most 0.4%.
MAGNITUDE_TOLERANCE = 0.005


class PatchMagnitudes:
    """One magnitude per tensor of the LoRAs on a model, of which the hash covers only the signs."""

    def __init__(self, values: Iterable[float]) -> None:
        self.values = np.fromiter(values, "<f4")

    def to_json(self) -> str:
        return b64encode(self.values.tobytes()).decode()

    def matches_json(self, stored: str) -> bool:
        values = np.frombuffer(b64decode(stored), "<f4")
        return values.shape == self.values.shape and np.allclose(
            values, self.values, rtol=MAGNITUDE_TOLERANCE, atol=0
        )


Signature = ImageSketch | PatchMagnitudes | list["Signature"] | str | None


def serialize_signature(signature: Signature) -> Any:
    if isinstance(signature, list):
        return [serialize_signature(item) for item in signature]
    return (
        signature.to_json() if isinstance(signature, ImageSketch | PatchMagnitudes) else signature
    )


def matches_signature(signature: Signature, stored: Any) -> bool:
    """`stored` is JSON from a file. A malformed value is a mismatch."""
    try:
        if isinstance(signature, list):
            return len(signature) == len(stored) and all(map(matches_signature, signature, stored))
        if isinstance(signature, ImageSketch | PatchMagnitudes):
            return signature.matches_json(stored)
    except PARSE_ERRORS:
        return False
    return signature == stored
