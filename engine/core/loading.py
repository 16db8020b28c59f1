"""Builds the engine's parts from settings."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace

from radixserve.engine.kv_transfer.connector import TieredConnector
from radixserve.engine.lora.pool import AdapterPool, Device
from radixserve.engine.models.adapted import AdaptedMatrices
from radixserve.engine.models.decoder import Decoder
from radixserve.engine.models.encoder_decoder import EncoderDecoder
from radixserve.engine.models.interface import LanguageModel
from radixserve.engine.multimodal.encoder import ImageEncoder
from radixserve.engine.multimodal.source import ModelSource
from radixserve.engine.requests.choice import Choice
from radixserve.engine.runner.encoder_decoder import EncoderDecoderPass
from radixserve.engine.runner.forward import ForwardPass
from radixserve.engine.runner.head_screen import screen_head
from radixserve.engine.runner.kv_store import KVStore
from radixserve.engine.runner.page_mover import PageMover
from radixserve.engine.runner.platform import Platform
from radixserve.engine.runner.runner import Runner
from radixserve.engine.runner.sampler import Sampler
from radixserve.engine.runner.self_check import check_graphs, check_kernels
from radixserve.engine.runner.whole_passes import WholePasses
from radixserve.engine.scheduler.scheduler import Scheduler
from radixserve.engine.speculation.methods import create_drafter
from radixserve.engine.speculation.speculator import Speculator
from radixserve.engine.types.errors import StartupError
from radixserve.engine.types.settings import Settings
from radixserve.kernels.interface import AttentionSpec

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class EngineParts:
    platform: Platform
    runner: Runner
    scheduler: Scheduler[Choice]
    speculator: Speculator
    connector: TieredConnector
    max_model_len: int
    image_encoder: ImageEncoder | None
    weight_bytes: int
    adapter_pool: AdapterPool | None


class Executor:
    """Puts a model and its KV on one device. Under tensor parallelism a subclass spreads them over ranks."""

    def __init__(self, platform: Platform, memory_share: float) -> None:
        self.platform = platform
        self.memory_share = memory_share  # the part of the device to size the KV cache from

    def load_model(self, source: ModelSource) -> LanguageModel:
        return source.load(self.platform.backend)

    def start(
        self,
        model: LanguageModel,
        drafter_layers: Sequence[AttentionSpec],
        settings: Settings,
        context_length: int,
        sampler: Sampler,
        provisional_tokens: int,
    ) -> ForwardPass:
        platform, layers = self.platform, [*model.mixer_specs, *drafter_layers]
        store = KVStore(
            *(platform.backend, layers, platform.kv_dtype, settings, context_length, self.memory_share),
            provisional_tokens=provisional_tokens,
        )
        kind = EncoderDecoderPass if isinstance(model, EncoderDecoder) else ForwardPass
        return kind(model, store, platform.capture, sampler.last_tokens)

    def adapter_device(self, adapted: AdaptedMatrices) -> Device:
        return adapted

    def new_mover(self, store: KVStore) -> PageMover:
        return PageMover([pool.pages for pool in store.pools])


def load_parts(settings: Settings, source: ModelSource, executor: Executor) -> EngineParts:
    platform = executor.platform
    settings = replace(
        source.config.adapt(settings), max_running=min(settings.max_running, platform.max_batch_tokens)
    )
    backend = platform.backend
    model = executor.load_model(source)
    screen = screen_head(model, settings, platform)
    image_encoder = source.load_image_encoder(backend)
    weight_bytes = model.weight_bytes + (image_encoder.tower.weight_bytes if image_encoder else 0)
    sampler = Sampler(
        backend,
        settings.max_running,
        source.config.vocab_size if source.config.generates else 1,
        keep_last_tokens=platform.overlap,
    )
    drafter = create_drafter(settings, source, model, platform, sampler, executor.memory_share)

    drafter_layers = drafter.mixer_specs if drafter else ()
    measure_step = None if settings.kv_cache_tokens else platform.measure_step
    num_tokens, context_length = platform.max_batch_tokens, source.context_length
    provisional_tokens = 2 * num_tokens if measure_step else 0
    forward = executor.start(model, drafter_layers, settings, context_length, sampler, provisional_tokens)
    store, num_layers = forward.kv_store, len(model.mixer_specs)
    tapped_layers = drafter.tapped_layers if drafter else ()
    if measure_step:
        model.bind(store.layer_caches[:num_layers], tapped_layers)
        store.grow(measure_step(forward, num_tokens, source.config.longest_chunk(settings.max_model_len)))
    max_model_len, mover = _fit_context(context_length, store, settings), executor.new_mover(store)
    model.bind(store.layer_caches[:num_layers], tapped_layers)
    if drafter:
        drafter.bind(store.layer_caches[num_layers:])

    if platform.self_check:
        check_kernels(forward, settings)
        check_graphs(forward, max_model_len)
    managers, lookback = store.new_managers(), 1 if drafter_layers else 0
    connector = TieredConnector(settings, source.folder, forward, mover, managers, lookback)
    cache = store.new_cache(managers, lookback, connector)
    scheduler: Scheduler[Choice] = Scheduler(
        cache, platform.max_batch_tokens, settings.max_running, connector
    )
    keeps_all_states = drafter is not None and drafter.hidden_states == "all"
    capture = platform.capture if forward.graphs is not None and not platform.overlap else None
    whole_passes = WholePasses(forward, sampler, capture, screen) if capture else None
    runner = Runner(forward, sampler, connector, keeps_all_states, whole_passes, source.load_pooler(backend))
    speculator = Speculator(drafter, settings.speculative.adaptive, max_model_len, source.config.vocab_size)
    logger.info(
        "Loaded %s on %s: a context of %d tokens, and %s KV for %d",
        *(settings.model, backend.device, max_model_len, platform.kv_dtype),
        cache.pools[0].num_pages * settings.page_size,
    )
    adapted = model.adapted if isinstance(model, Decoder) else None
    adapter_pool = (
        AdapterPool(source.abilities.adapters, executor.adapter_device(adapted)) if adapted else None
    )
    return EngineParts(
        platform,
        runner,
        scheduler,
        speculator,
        connector,
        max_model_len,
        image_encoder,
        weight_bytes,
        adapter_pool,
    )


def _fit_context(context_length: int, store: KVStore, settings: Settings) -> int:
    if store.capacity_tokens >= context_length:
        return context_length
    if settings.max_model_len:
        holds = f"the KV cache holds only {store.capacity_tokens} tokens"
        raise StartupError(f"setting max_model_len: is {context_length}, but {holds}")
    logger.warning("The KV cache limits the context to %d tokens", store.capacity_tokens)
    return store.capacity_tokens
