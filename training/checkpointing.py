"""Training checkpoints (the resume state in docs/formats.md) and their periodic saving."""

import json
import time
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress

import torch
from safetensors import SafetensorError
from safetensors.torch import load
from torch import Tensor

from ..errors import UltraStyleError
from ..lora.checksum import serialize_with_checksum, validate_checksum
from ..lora.store import CheckpointDirectory
from .trainer import AdapterTrainer, Trainers, count_completed_steps

FORMAT_VERSION = 1
FORMAT_KEY = "ultrastyle_resume_format"
# Allowing for a slow step and a slow disk, a killed process loses under 30 seconds.
SAVE_INTERVAL_SECONDS = 15.0


def build_checkpoint(trainers: Trainers) -> dict[str, Tensor]:
    """Copy the trainers' state to the CPU, so that it can be written while training continues."""
    checkpoint = {FORMAT_KEY: torch.tensor(FORMAT_VERSION)}
    for role, trainer in trainers.items():
        for name, tensor in trainer.state_dict().items():
            checkpoint[f"{role.name}.{name}"] = tensor.to("cpu", copy=True).contiguous()
    return checkpoint


def extract_state_dict(checkpoint: dict[str, Tensor], trainer: AdapterTrainer) -> dict[str, Tensor]:
    """Return the part of `checkpoint` for `trainer`. Raise ValueError if it does not match."""
    state = {}
    for name, expected in trainer.state_dict().items():
        key = f"{trainer.config.role.name}.{name}"
        if (actual := checkpoint.get(key)) is None:
            raise ValueError(f"tensor {key!r} is missing")
        if actual.dtype != expected.dtype:
            raise ValueError(f"tensor {key!r} has dtype {actual.dtype}; expected {expected.dtype}")
        shape = [*expected.shape]
        if name == "losses":
            shape = [min(actual.numel(), trainer.config.step_count)]
        if [*actual.shape] != shape:
            raise ValueError(f"tensor {key!r} has shape {[*actual.shape]}; expected {shape}")
        if not actual.isfinite().all():
            raise ValueError(f"tensor {key!r} contains NaN or infinity")
        if name in trainer.rng_state:
            try:
                torch.Generator().set_state(actual)
            except RuntimeError as error:
                raise ValueError(f"tensor {key!r} is not a generator state") from error
        state[name] = actual
    return state


def parse_header(data: bytes) -> dict[str, str]:
    """safetensors returns metadata for a path only, which another process may have replaced."""
    header_length = int.from_bytes(data[:8], "little")
    return json.loads(data[8 : 8 + header_length]).get("__metadata__") or {}


def load_checkpoint(trainers: Trainers, data: bytes) -> None:
    """Restore every trainer, or raise ValueError and restore none."""
    try:
        checkpoint = load(data)
        version = int(checkpoint[FORMAT_KEY])
    except (SafetensorError, KeyError, RuntimeError) as error:
        raise ValueError(error) from error
    if version > FORMAT_VERSION:
        raise UltraStyleError(
            f"The training checkpoint has format {version}; this release reads up to "
            f"{FORMAT_VERSION}. Update the pack to resume it."
        )
    validate_checksum(checkpoint, parse_header(data))
    states = {trainer: extract_state_dict(checkpoint, trainer) for trainer in trainers.values()}
    for trainer, state in states.items():
        trainer.load_state_dict(state)


def write_checkpoints(checkpoints: dict[CheckpointDirectory, dict[str, Tensor]]) -> None:
    for directory, checkpoint in checkpoints.items():
        data = serialize_with_checksum(checkpoint, {})
        directory.write_with_retry(directory.checkpoint_path, data)


class CheckpointManager:
    """Resumes and saves `groups`. Trainers that depend on each other are in the same group."""

    def __init__(self, groups: dict[CheckpointDirectory, Trainers]) -> None:
        self.groups = dict(groups)
        self.messages: list[str] = []
        for directory, trainers in groups.items():
            path = directory.checkpoint_path
            try:
                with suppress(FileNotFoundError):
                    load_checkpoint(trainers, path.read_bytes())
            except ValueError as error:
                self.messages.append(
                    f"{directory.path.name}/{path.name} is corrupt ({error}), so training "
                    "restarted from step 0."
                )
        self.saved_step_counts = self.get_step_counts()
        self.last_save_time = time.monotonic()
        # A checkpoint is about 200 MB, so it is written off the training thread.
        self.writer = ThreadPoolExecutor(1)
        self.pending_write: Future[None] = self.writer.submit(write_checkpoints, {})

    def get_step_counts(self) -> dict[CheckpointDirectory, int]:
        return {directory: count_completed_steps(group) for directory, group in self.groups.items()}

    def wait_for_write(self) -> None:
        """Block until the pending write ends, and raise its error if it failed."""
        self.pending_write.result()

    def save_checkpoint(self) -> None:
        self.wait_for_write()
        step_counts = self.get_step_counts()
        checkpoints = {
            directory: build_checkpoint(trainers)
            for directory, trainers in self.groups.items()
            if step_counts[directory] > self.saved_step_counts[directory]
        }
        self.saved_step_counts, self.last_save_time = step_counts, time.monotonic()
        self.pending_write = self.writer.submit(write_checkpoints, checkpoints)

    def save_if_due(self) -> None:
        if time.monotonic() - self.last_save_time >= SAVE_INTERVAL_SECONDS:
            self.save_checkpoint()
        elif self.pending_write.done():
            self.wait_for_write()

    def delete_finished_checkpoints(self) -> None:
        """Call after the finished trainers' adapters are saved."""
        # Waits without raising, so that a pending write cannot recreate a deleted directory.
        self.pending_write.exception()
        for directory, trainers in list(self.groups.items()):
            if all(trainer.is_finished for trainer in trainers.values()):
                directory.delete_directory()
                del self.groups[directory]

    def close(self) -> None:
        self.writer.shutdown()
