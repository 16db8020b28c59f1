"""The engine: requests go in, and each step gives their new output."""

from pathlib import Path
from typing import Any

from radixserve.engine.cache.pins import Pins
from radixserve.engine.core.engine_core import EngineCore
from radixserve.engine.core.live_requests import LiveRequests
from radixserve.engine.core.loading import Executor, load_parts
from radixserve.engine.core.stats import TOTALS, kv_stats, tier_stats
from radixserve.engine.core.warm_prompts import warm_cache
from radixserve.engine.models.weights import Weights
from radixserve.engine.multimodal.source import ModelSource
from radixserve.engine.requests.builder import RequestBuilder
from radixserve.engine.requests.request import Request
from radixserve.engine.runner.platform import Platform, choose_platform
from radixserve.engine.types.data import Prompt
from radixserve.engine.types.errors import EngineFailure
from radixserve.engine.types.faults import catch_fault
from radixserve.engine.types.outputs import RequestStreamOutput
from radixserve.engine.types.params import SamplingParams
from radixserve.engine.types.settings import Settings
from radixserve.engine.types.tasks import PoolingParams


class Engine:
    """Use it from one thread. Only `prepare`, `cache_events` and the tokenizer may be used from others.

    `platform` and `weights` replace those that the settings lead to, for tests and benchmarks.
    `memory_share` is the part of the device that is this engine's to size its KV cache from. An `executor`
    takes the place of the platform and the share.
    """

    def __init__(
        self,
        settings: Settings,
        platform: Platform | None = None,
        weights: Weights | None = None,
        memory_share: float = 1.0,
        executor: Executor | None = None,
    ) -> None:
        source = ModelSource(settings, weights)
        executor = executor or Executor(platform or choose_platform(settings, source.config), memory_share)
        parts = load_parts(settings, source, executor)
        self.settings = settings
        self.tokenizer, self.abilities = source.tokenizer, source.abilities
        self.max_model_len = parts.max_model_len
        self.vocab_size = source.config.vocab_size
        self.image_encoder, self._weight_bytes = parts.image_encoder, parts.weight_bytes
        self.runner = parts.runner
        self.scheduler = parts.scheduler
        self.speculator = parts.speculator
        self.connector, self.adapter_pool = parts.connector, parts.adapter_pool
        self.pins = Pins(self.scheduler.cache, settings.pinning.share)
        self.builder = RequestBuilder(source, self.max_model_len, self.image_encoder)
        self._requests = LiveRequests(
            self.scheduler, self.tokenizer, self.pins, self.connector, self.adapter_pool
        )
        self._core = EngineCore(parts, self._requests, self.builder)
        self._core.probe()  # compiles the kernels before the first request
        if settings.pinning.warm_prompts:
            warm_cache(Path(settings.pinning.warm_prompts).expanduser(), self, self.pins)
        self._requests.totals.clear()

    @property
    def has_work(self) -> bool:
        return bool(self._requests.by_id)

    def prepare(
        self,
        request_id: str,
        prompt: Prompt,
        params: SamplingParams | PoolingParams,
        cache_salt: str | None = None,
        tenant: str = "",
        sibling: Request | None = None,
    ) -> Request:
        """Tokenize and check a request, raising RequestError if it can't be served."""
        return self.builder.build(request_id, prompt, params, cache_salt, tenant, sibling)

    def add(self, request: Request) -> None:
        self._requests.add(request)

    def cancel(self, request_id: str) -> None:
        """Stop every choice of a request, which then gives no more output. Unknown ids are ignored."""
        self._requests.forget(request_id, keep_kv=True)
        self.connector.save()

    def step(self, seconds: float = 0.0) -> list[RequestStreamOutput]:
        """Run one forward pass, or while all requests decode, as many as take about `seconds`.

        With overlap, it returns the output of the step before. A step that fails is tried again by later
        calls. Raises only EngineFailure.
        """
        if fault := catch_fault("Recovery", lambda: self._step(seconds)):
            raise EngineFailure(f"the engine can't recover from a fault ({fault.kind})")
        return self._requests.take_outputs()

    def stats(self) -> dict[str, Any]:
        kv = kv_stats(self.scheduler.cache, self.runner.forward.kv_store)
        return {
            "running": len(self.scheduler.running),
            "waiting": len(self.scheduler.waiting),
            "preemptions": self.scheduler.num_preemptions,
            "kv": {**kv, "pinned_pages": self.pins.num_pages, "pin_quota_pages": self.pins.quota_pages},
            "tiers": tier_stats(
                self.scheduler.cache, kv, self.connector.tiers, self._requests.totals["cached_tokens"]
            ),
            "weight_bytes": self._weight_bytes,
            "totals": {name: self._requests.totals[name] for name in TOTALS},
        }

    def cache_events(self, cursor: str | None = None) -> dict[str, Any]:
        """The blocks stored and removed since `cursor`, which an earlier call gave."""
        return self.connector.events.read(cursor)

    def _step(self, seconds: float) -> None:
        self.pins.expire()
        self._core.step(seconds)
