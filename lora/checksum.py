"""The checksum in the header of adapters and training checkpoints. See docs/formats.md."""

import hashlib
import json

import torch
from safetensors.torch import save
from torch import Tensor

CHECKSUM_KEY = "ultrastyle_checksum"


def compute_checksum(tensors: dict[str, Tensor]) -> str:
    """Independent of the header and the tensor order, which another tool may rewrite."""
    hasher = hashlib.sha256()
    for key, tensor in sorted(tensors.items()):
        hasher.update(json.dumps([key, tensor.shape]).encode())
        hasher.update(tensor.cpu().flatten().contiguous().view(torch.uint8).numpy().data)
    return hasher.hexdigest()


def serialize_with_checksum(tensors: dict[str, Tensor], header: dict[str, str]) -> bytes:
    return save(tensors, header | {CHECKSUM_KEY: compute_checksum(tensors)})


def validate_checksum(tensors: dict[str, Tensor], header: dict[str, str]) -> None:
    """Raise ValueError on a mismatch. The checksum is optional in both formats."""
    if CHECKSUM_KEY in header and header[CHECKSUM_KEY] != compute_checksum(tensors):
        raise ValueError("its tensors do not match its checksum")
