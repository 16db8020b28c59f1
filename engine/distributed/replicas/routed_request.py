"""One request's way through the cluster."""

from dataclasses import replace

from radixserve.engine.cache.blocks import hash_blocks
from radixserve.engine.distributed.replicas.link import Link
from radixserve.engine.distributed.replicas.router import Demand
from radixserve.engine.distributed.replicas.transcript import Transcript
from radixserve.engine.requests.builder import RequestBuilder
from radixserve.engine.requests.request import Request
from radixserve.engine.types.data import split_data
from radixserve.engine.types.outputs import Usage
from radixserve.engine.types.params import SamplingParams


class RoutedRequest:
    def __init__(self, request: Request, page_size: int) -> None:
        self.request = request
        self.request_id = request.request_id
        self.demand = Demand(hash_blocks(request.salt, request.cache_keys(), page_size), request.params.n)
        self.transcript = Transcript(request)
        self.decoder: Link | None = None  # None while no replica is ready
        self.prefiller: Link | None = None  # while it works on the prompt
        self.head: Request | None = None  # the prompt's start, while a transfer of its KV is being arranged
        self.prefill_usage: Usage | None = None
        self.in_transit: set[bytes] = set()  # blocks on their way to the decoder, or waiting there
        self.awaited: RoutedRequest | None = None  # whose payload has blocks that this request lacks too
        self.has_waited = False
        self.num_losses = 0  # replicas that have died under it since its last output
        self._page_size = page_size

    def cut_head(self, builder: RequestBuilder) -> Request | None:
        """A request for just the KV of the prompt's full blocks, short of the last token and of any image
        that they would cut. None if nothing of the kind can be handed over."""
        request = self.request
        cut = (len(request.prompt_ids) - 1) // self._page_size * self._page_size
        cut = next(
            (start for start, image in request.images.items() if start < cut < start + len(image)), cut
        )
        if cut < self._page_size or request.params.prompt_logprobs is not None or request.pooling:
            return None
        data, _ = split_data(request.data(), cut)
        params = SamplingParams(max_tokens=0, priority=request.params.priority)
        head = builder.build(self.request_id, data, params, None, request.tenant)
        return replace(head, salt=request.salt, adapter=request.adapter)
