"""A bounded cache of recorded forward passes, keyed by the padded size of the step."""

import logging
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator
from contextlib import suppress
from typing import Any, Generic, TypeVar

import torch
from torch import Tensor

from radixserve.engine.models.config import ModelConfig
from radixserve.engine.types.gc_pause import without_garbage_collection

logger = logging.getLogger(__name__)

Shape = TypeVar("Shape", bound=Hashable)
Result = TypeVar("Result")
Replay = Callable[[], Any]
Capture = Callable[[Replay], Replay]

# With a hidden size of 4,096, a larger step keeps the device busy for longer than Python takes to launch it.
MAX_GRAPH_TOKENS = 1024
_MAX_GRAPHS = 96
_MAX_FAILURES_IN_A_ROW = 4  # after which the fault is taken to be no shape's


def max_unpadded_graph_tokens(config: ModelConfig, device: torch.device) -> int:
    """A narrow model's larger steps are over sooner, so they gain from a graph too, unless it adds work."""
    skips_layers = getattr(config.pretrained, "num_kv_shared_layers", 0)  # for a prompt, without a graph
    if device.type == "cpu" or skips_layers:
        return 0
    return min(MAX_GRAPH_TOKENS * 4096**2 // int(config.pretrained.hidden_size) ** 2, 4 * MAX_GRAPH_TOKENS)


def cuda_capture() -> Capture:
    """Graphs share one memory pool, so a replay's result is valid only until the next replay of any.

    Recording runs nothing and waits for nothing, so a step may be in flight. `torch.cuda.graph` would
    drain the device and empty the allocators' caches. The pass must have run before, to compile it.
    """
    pool = torch.cuda.graph_pool_handle()
    stream = torch.cuda.Stream()
    first_graph: torch.cuda.CUDAGraph | None = None  # a pool can't be used again once its last graph is gone

    def capture(forward: Replay) -> Replay:
        nonlocal first_graph
        # Destroying another graph, such as a discarded engine's, would spoil the recording.
        with torch.cuda.device(stream.device), without_garbage_collection():
            # A thread's handle can't be made while recording. The stream's workspace must be, so that it
            # lies in the pool: torch frees it with any one graph, while the others still write to it.
            torch.cuda.current_blas_handle()
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.stream(stream):
                graph.capture_begin(pool=pool, capture_error_mode="thread_local")
                try:
                    result = forward()
                finally:
                    _end_capture(graph, stream.device, pool)
        first_graph = first_graph or graph

        def replay() -> Any:
            graph.replay()
            return result

        return replay

    return capture


def _end_capture(graph: torch.cuda.CUDAGraph, device: torch.device, pool: tuple[int, int]) -> None:
    try:
        graph.capture_end()
    except RuntimeError:
        # Some releases leave the allocator recording, and it then never reclaims what two streams used.
        with suppress(RuntimeError):
            torch._C._cuda_endAllocateToPool(device.index, pool)
        raise


class GraphCache(Generic[Shape, Result]):
    """Records a shape the second time that it comes, as many shapes of mixed steps never come again."""

    def __init__(self, forward: Callable[..., Result], capture: Capture, capacity: int = _MAX_GRAPHS) -> None:
        """`forward` takes a shape, and then tensors whose sizes follow from it."""
        self._forward = forward
        self._capture = capture
        self._capacity = capacity
        self.failures: dict[Shape, str] = {}  # why each of these shapes runs without a graph
        self._num_failures_in_a_row = 0
        self._seen: set[Shape] = set()
        self._graphs: OrderedDict[Shape, tuple[list[Tensor], Callable[[], Result]]] = OrderedDict()

    def __len__(self) -> int:
        return len(self._graphs)

    def run(self, shape: Shape, *inputs: Tensor) -> Result:
        return next(self.repeat(shape, *inputs))

    def repeat(self, shape: Shape, *inputs: Tensor) -> Iterator[Result]:
        """Run again and again, for a `forward` that changes its inputs."""
        graph = self._graphs.get(shape)
        if graph is None and shape in self._seen and self._may_record(shape):
            graph = self._record(shape, [each.clone() for each in inputs])
        while graph is None:
            result = self._forward(shape, *inputs)
            self._seen.add(shape)
            yield result
        self._graphs.move_to_end(shape)
        buffers, replay = graph
        for buffer, values in zip(buffers, inputs, strict=True):
            buffer.copy_(values)
        while True:
            yield replay()

    def _may_record(self, shape: Shape) -> bool:
        return shape not in self.failures and self._num_failures_in_a_row < _MAX_FAILURES_IN_A_ROW

    def _record(
        self, shape: Shape, buffers: list[Tensor]
    ) -> tuple[list[Tensor], Callable[[], Result]] | None:
        """A failure, such as running out of memory, costs that shape's speed and no request."""
        try:
            self._graphs[shape] = buffers, self._capture(lambda: self._forward(shape, *buffers))
        except Exception as error:
            self.failures[shape] = f"recording one failed with {error!r}"
            self._num_failures_in_a_row += 1
            logger.warning("Steps like %s will run without a graph: %s", shape, self.failures[shape])
            return None
        self._num_failures_in_a_row = 0
        if len(self._graphs) > self._capacity:
            self._seen.remove(self._graphs.popitem(last=False)[0])
        return self._graphs[shape]
