"""Builds the engine's parts from settings."""

import logging
from dataclasses import dataclass, replace
from functools import partial

from radixserve.engine.core.choice import Choice
from radixserve.engine.distributed.tensor_parallel.layers import ShardedLayers
from radixserve.engine.distributed.tensor_parallel.leader import (
    LeadingForwardPass,
    LeadingMover,
    LeadingStore,
)
from radixserve.engine.distributed.tensor_parallel.rank import Rank, joining
from radixserve.engine.kv_transfer.mover import PageMover
from radixserve.engine.kv_transfer.offloader import Offloader
from radixserve.engine.models.layers import WholeLayers
from radixserve.engine.models.weights import Weights
from radixserve.engine.multimodal.encoder import ImageEncoder
from radixserve.engine.multimodal.source import ModelSource
from radixserve.engine.runner.forward import ForwardPass
from radixserve.engine.runner.kv_store import KVStore
from radixserve.engine.runner.platform import Platform, choose_platform
from radixserve.engine.runner.runner import Runner
from radixserve.engine.runner.sampler import Sampler
from radixserve.engine.runner.self_check import check_graphs, check_kernels
from radixserve.engine.scheduler.scheduler import Scheduler
from radixserve.engine.speculation.methods import create_drafter
from radixserve.engine.speculation.speculator import Speculator
from radixserve.engine.types.errors import StartupError
from radixserve.engine.types.settings import Settings

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class EngineParts:
    source: ModelSource
    platform: Platform
    runner: Runner
    scheduler: Scheduler[Choice]
    speculator: Speculator
    offloader: Offloader
    max_model_len: int
    image_encoder: ImageEncoder | None
    weight_bytes: int


def load_parts(
    settings: Settings, platform: Platform | None, weights: Weights | None, memory_share: float
) -> EngineParts:
    source = ModelSource(settings, weights)
    if settings.tensor_parallel == 1:
        return _load(
            settings, source, platform or choose_platform(settings, source.config.dtype), memory_share
        )
    with joining(settings, source.config, platform, leads=True) as rank:
        return _load(settings, source, rank.platform, memory_share * rank.memory_share, rank)


def _load(
    settings: Settings, source: ModelSource, platform: Platform, memory_share: float, rank: Rank | None = None
) -> EngineParts:
    settings = replace(settings, max_running=min(settings.max_running, platform.max_batch_tokens))
    backend = platform.backend
    model = source.load(backend, partial(ShardedLayers, rank.group) if rank else WholeLayers)
    image_encoder = source.load_image_encoder(backend)
    weight_bytes = model.weight_bytes + (image_encoder.tower.weight_bytes if image_encoder else 0)
    sampler = Sampler(backend, settings.max_running, keep_last_tokens=platform.overlap)
    drafter = create_drafter(settings, source, model, platform, sampler, memory_share)

    drafter_layers = drafter.attention_specs if drafter else ()
    layers, context_length = model.attention_specs, source.context_length
    store: KVStore
    forward: ForwardPass
    mover: PageMover
    if rank:
        store = LeadingStore(rank, layers, drafter_layers, settings, context_length, memory_share)
        forward = LeadingForwardPass(model, store, sampler.last_tokens)
        mover = LeadingMover(store)
    else:
        all_layers = [*layers, *drafter_layers]
        store = KVStore(backend, all_layers, platform.kv_dtype, settings, context_length, memory_share)
        forward = ForwardPass(model, store, platform.capture, sampler.last_tokens)
        mover = PageMover([pool.pages for pool in store.pools])
    max_model_len = _fit_context(context_length, store, settings)
    num_layers = len(layers)
    model.bind(store.layer_caches[:num_layers], drafter.tapped_layers if drafter else ())
    if drafter:
        drafter.bind(store.layer_caches[num_layers:])

    if platform.self_check:
        check_kernels(forward, settings)
        check_graphs(forward, max_model_len)
    runner = Runner(forward, sampler, keeps_all_states=drafter is not None and drafter.hidden_states == "all")
    cache = store.new_cache(lookback=1 if drafter_layers else 0)
    scheduler: Scheduler[Choice] = Scheduler(cache, platform.max_batch_tokens, settings.max_running)
    speculator = Speculator(drafter, settings.speculative.adaptive, max_model_len, source.config.vocab_size)
    offloader = Offloader(settings, source.folder, forward, scheduler, mover)
    logger.info(
        "Loaded %s on %s: a context of %d tokens, and %s KV for %d",
        *(settings.model, backend.device, max_model_len, platform.kv_dtype),
        cache.pools[0].num_pages * settings.page_size,
    )
    return EngineParts(
        source, platform, runner, scheduler, speculator, offloader, max_model_len, image_encoder, weight_bytes
    )


def _fit_context(context_length: int, store: KVStore, settings: Settings) -> int:
    if store.capacity_tokens >= context_length:
        return context_length
    if settings.max_model_len:
        holds = f"the KV cache holds only {store.capacity_tokens} tokens"
        raise StartupError(f"setting max_model_len: is {context_length}, but {holds}")
    logger.warning("The KV cache limits the context to %d tokens", store.capacity_tokens)
    return store.capacity_tokens
