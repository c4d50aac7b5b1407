"""Times the steps of interleaved cases, so that drift in the machine's speed affects them all."""

import gc
import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from itertools import pairwise
from typing import Any

import torch
from torch._dynamo.exc import TorchDynamoException
from torch.optim.optimizer import register_optimizer_step_post_hook

from ...comfyui.training.unet import unload_models
from ...errors import UltraStyleError

# A case that does not fit, or a peer that is not installed or cannot be compiled here.
SKIPPING_ERRORS = (torch.OutOfMemoryError, UltraStyleError, TorchDynamoException)


class StepTimer:
    """A step ends at each optimizer step, and wherever a case calls `record_timestamp`."""

    def __init__(self) -> None:
        self.timestamps: list[float] = []

    def record_timestamp(self, *_: Any) -> None:
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        self.timestamps.append(time.perf_counter())

    def measure_case(self, run_case: Callable[[], Any]) -> list[float]:
        """Return each step's seconds. The first step includes the setup."""
        gc.collect()
        if torch.cuda.is_available():
            torch.cuda.reset_peak_memory_stats()
        self.timestamps = [time.perf_counter()]
        with register_optimizer_step_post_hook(self.record_timestamp):
            run_case()
        return [end - start for start, end in pairwise(self.timestamps)]

    def measure_cases(
        self, cases: dict[str, Callable[[], Any]], round_count: int
    ) -> dict[str, Any]:
        first_steps: dict[str, list[float]] = defaultdict(list)
        steps: dict[str, list[float]] = defaultdict(list)
        peaks, errors = {}, {}
        unload_models()
        initial_bytes = torch.cuda.memory_allocated() if torch.cuda.is_available() else 0
        for label, run_case in list(cases.items()) * round_count:
            if label in errors:
                continue
            try:
                first, *others = self.measure_case(run_case)
            except SKIPPING_ERRORS as error:
                errors[label] = str(error).partition("\n")[0]
                continue
            first_steps[label].append(first)
            steps[label] += others
            # In a later round, the previous round's model is still loaded.
            if torch.cuda.is_available() and label not in peaks:
                peak_bytes = torch.cuda.max_memory_allocated() - initial_bytes
                peaks[label] = round(peak_bytes / 2**30, 2)
        return {
            "seconds_per_step": {
                label: {"median": statistics.median(item), "least": min(item), "most": max(item)}
                for label, item in steps.items()
            },
            "seconds_to_the_end_of_step_1": {
                label: statistics.median(item) for label, item in first_steps.items()
            },
            "peak_allocated_gib": peaks,
            "skipped": errors,
        }
