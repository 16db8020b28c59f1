"""A bounded cache of recorded forward passes, keyed by the padded size of the step."""

from collections import OrderedDict
from collections.abc import Callable

import torch
from torch import Tensor

from radixserve.engine.scheduler.batch import BatchState

Replay = Callable[[], Tensor]
Capture = Callable[[Replay], Replay]

# A larger step keeps the device busy for longer than Python takes to launch it.
MAX_GRAPH_TOKENS = 1024
_MAX_GRAPHS = 96


def cuda_capture() -> Capture:
    """Graphs share one memory pool, so a replay's result is valid only until the next replay of any."""
    pool = torch.cuda.graph_pool_handle()
    stream = torch.cuda.Stream()

    def capture(forward: Replay) -> Replay:
        graph = torch.cuda.CUDAGraph()
        # The eager run gives cuBLAS its workspace on this stream. It stores the KV that a replay would.
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            forward()
        with torch.cuda.graph(graph, pool=pool, stream=stream, capture_error_mode="thread_local"):
            result = forward()

        def replay() -> Tensor:
            graph.replay()
            return result

        return replay

    return capture


class GraphCache:
    """Records a size the second time that it comes, as many sizes of mixed steps never come again."""

    def __init__(
        self, forward: Callable[[Tensor, BatchState], Tensor], capture: Capture, capacity: int = _MAX_GRAPHS
    ) -> None:
        self._forward = forward
        self._capture = capture
        self._capacity = capacity
        self._seen: set[BatchState] = set()
        self._graphs: OrderedDict[BatchState, tuple[Tensor, Replay]] = OrderedDict()

    def __len__(self) -> int:
        return len(self._graphs)

    def run(self, inputs: Tensor, shape: BatchState) -> Tensor:
        if shape not in self._seen:
            self._seen.add(shape)
            return self._forward(inputs, shape)
        if shape not in self._graphs:
            buffer = inputs.clone()
            self._graphs[shape] = buffer, self._capture(lambda: self._forward(buffer, shape))
            if len(self._graphs) > self._capacity:
                self._seen.remove(self._graphs.popitem(last=False)[0])
        self._graphs.move_to_end(shape)
        static_inputs, replay = self._graphs[shape]
        static_inputs.copy_(inputs)
        return replay()
