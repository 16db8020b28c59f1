"""A bounded cache of recorded forward passes, keyed by the padded size of the step."""

import logging
from collections import OrderedDict
from collections.abc import Callable
from contextlib import suppress

import torch
from torch import Tensor

from radixserve.engine.scheduler.batch import BatchState
from radixserve.engine.types.gc_pause import without_garbage_collection

logger = logging.getLogger(__name__)

Replay = Callable[[], Tensor]
Capture = Callable[[Replay], Replay]

# A larger step keeps the device busy for longer than Python takes to launch it.
MAX_GRAPH_TOKENS = 1024
_MAX_GRAPHS = 96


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

        def replay() -> Tensor:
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


class GraphCache:
    """Records a size the second time that it comes, as many sizes of mixed steps never come again."""

    def __init__(
        self, forward: Callable[[Tensor, BatchState], Tensor], capture: Capture, capacity: int = _MAX_GRAPHS
    ) -> None:
        self._forward = forward
        self._capture = capture
        self._capacity = capacity
        self.failure: str | None = None  # why no more graphs are recorded
        self._seen: set[BatchState] = set()
        self._graphs: OrderedDict[BatchState, tuple[Tensor, Replay]] = OrderedDict()

    def __len__(self) -> int:
        return len(self._graphs)

    def run(self, inputs: Tensor, shape: BatchState) -> Tensor:
        if shape in self._seen and shape not in self._graphs and not self.failure:
            self._record(inputs.clone(), shape)
        if shape not in self._graphs:
            result = self._forward(inputs, shape)
            self._seen.add(shape)
            return result
        self._graphs.move_to_end(shape)
        static_inputs, replay = self._graphs[shape]
        static_inputs.copy_(inputs)
        return replay()

    def _record(self, buffer: Tensor, shape: BatchState) -> None:
        """A failure, such as running out of memory, costs speed and no request."""
        try:
            self._graphs[shape] = buffer, self._capture(lambda: self._forward(buffer, shape))
        except Exception as error:
            self.failure = f"recording one failed with {error!r}"
            logger.warning("Steps of new sizes will run without CUDA graphs: %s", self.failure)
        if len(self._graphs) > self._capacity:
            self._seen.remove(self._graphs.popitem(last=False)[0])
