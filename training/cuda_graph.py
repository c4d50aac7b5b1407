"""Replays a training pass from a CUDA graph, which launches all its kernels in one call."""

import logging
from collections.abc import Callable, Hashable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

# SPA has 5 sample shapes, and SSE up to 2 per aspect ratio.
MAX_GRAPH_COUNT = 12
# Relative to the norm. The GPU's attention backward pass sums in a nondeterministic order.
REPLAY_TOLERANCE = 0.05

PassFunction = Callable[[Any], Sequence[Tensor]]


def log_eager_fallback(reason: str) -> None:
    logging.warning("UltraStyle trains without CUDA graphs: %s.", reason)


def list_tensors(inputs: Any) -> list[Tensor]:
    return [leaf for leaf in tree_leaves(inputs) if isinstance(leaf, Tensor)]


@dataclass(frozen=True)
class CapturedPass:
    graph: torch.cuda.CUDAGraph
    input_buffers: Sequence[Tensor]
    outputs: Sequence[Tensor]

    def replay_graph(self, inputs: Any) -> Sequence[Tensor]:
        for buffer, tensor in zip(self.input_buffers, list_tensors(inputs), strict=True):
            buffer.copy_(tensor)
        self.graph.replay()
        return self.outputs


class GraphRunner:
    """Keeps one graph per key and input shapes, all in one memory pool.

    A graph's first replay is compared with an eager pass. After any failure, passes run eagerly.
    """

    def __init__(
        self,
        device: torch.device,
        create_capture_context: Callable[[], AbstractContextManager[Any]],
    ) -> None:
        self.device, self.create_capture_context = device, create_capture_context
        self.stream = torch.cuda.Stream(device)
        self.passes: dict[Hashable, CapturedPass] = {}
        self.verified_keys: set[Hashable] = set()
        self.is_enabled = True

    def run_pass(self, key: Hashable, function: PassFunction, inputs: Any) -> Sequence[Tensor]:
        """Return `function(inputs)`, which is valid until the next call.

        `inputs` are nested lists and tuples. `function` must be idempotent, and depend only on
        `key` and on tensors.
        """
        key = key, *(tensor.shape for tensor in list_tensors(inputs))
        if self.is_enabled and key not in self.passes:
            try:
                self.add_graph(key, function, inputs)
            except RuntimeError as error:
                log_eager_fallback(str(error).partition("\n")[0].rstrip("."))
                self.is_enabled = False
                self.passes.clear()
        return self.passes[key].replay_graph(inputs) if key in self.passes else function(inputs)

    def add_graph(self, key: Hashable, function: PassFunction, inputs: Any) -> None:
        if key in self.verified_keys:
            self.passes[key] = self.capture_pass(function, inputs)
            return
        if len(self.verified_keys) == MAX_GRAPH_COUNT:
            raise RuntimeError(f"the samples have more than {MAX_GRAPH_COUNT} shapes")
        # The memory plan has room for one pass: the pool's or an eager one.
        torch.cuda.synchronize(self.device)
        self.passes.clear()
        torch.cuda.empty_cache()
        expected = self.run_warmup(function, inputs)
        # fp16 overflows until the loss scale has adapted. The next pass tries again.
        if not all(tensor.isfinite().all() for tensor in expected):
            return
        captured = self.capture_pass(function, inputs)
        for output in captured.outputs:
            output.fill_(torch.nan)
        for actual, reference in zip(captured.replay_graph(inputs), expected, strict=True):
            error = (actual - reference).norm(dtype=torch.float32)
            if not error <= REPLAY_TOLERANCE * reference.norm(dtype=torch.float32):
                raise RuntimeError("the first replay differs from the eager pass")
        self.passes[key] = captured
        self.verified_keys.add(key)

    def run_warmup(self, function: PassFunction, inputs: Any) -> list[Tensor]:
        """Run on the capture stream, so that libraries and caches initialize outside the graph."""
        try:
            with torch.cuda.stream(self.stream):
                return [output.clone() for output in function(inputs)]
        finally:
            torch.cuda.synchronize(self.device)

    def capture_pass(self, function: PassFunction, inputs: Any) -> CapturedPass:
        graph, buffers = torch.cuda.CUDAGraph(), tree_map_only(Tensor, Tensor.clone, inputs)
        pool = next((item.graph.pool() for item in self.passes.values()), None)
        with (
            self.create_capture_context(),
            # `torch.cuda.graph` does not restore the current stream after a failed capture.
            torch.cuda.stream(self.stream),
            # Other threads of ComfyUI may call CUDA meanwhile.
            torch.cuda.graph(graph, pool, self.stream, capture_error_mode="thread_local"),
        ):
            return CapturedPass(graph, list_tensors(buffers), function(buffers))
