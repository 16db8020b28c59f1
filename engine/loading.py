"""Builds the engine's parts from settings."""

import logging
from dataclasses import dataclass, replace
from pathlib import Path

from radixserve.engine.cache.kv_cache import KVCache
from radixserve.engine.cache.page_pool import PagePool
from radixserve.engine.errors import StartupError
from radixserve.engine.models.checkpoint import locate, weight_files
from radixserve.engine.models.config import ModelConfig
from radixserve.engine.models.decoder import Decoder
from radixserve.engine.models.weights import SafetensorsWeights, Weights
from radixserve.engine.runner.kv_store import KVStore
from radixserve.engine.runner.platform import Platform, choose_platform
from radixserve.engine.runner.runner import Runner
from radixserve.engine.sampling.grammar import MAX_RESPELLED_TOKENS
from radixserve.engine.settings import Settings
from radixserve.engine.text.tokenizer import Tokenizer

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class LoadedModel:
    config: ModelConfig
    tokenizer: Tokenizer
    platform: Platform
    runner: Runner
    cache: KVCache
    max_model_len: int


def load_model(settings: Settings, platform: Platform | None, weights: Weights | None) -> LoadedModel:
    folder = locate(settings.model) if weights is None else Path(settings.model)
    config = ModelConfig.read(folder)
    context_length = config.context_length(settings.max_model_len)
    platform = platform or choose_platform(settings, config.dtype)
    settings = replace(settings, max_running=min(settings.max_running, platform.max_batch_tokens))
    tokenizer = Tokenizer(folder, config.vocab_size, settings.chat_template)
    quantization = None if settings.quantization == "none" else settings.quantization
    weights = weights or SafetensorsWeights(weight_files(folder))
    model = Decoder(config, weights, platform.backend, context_length, quantization)

    store = KVStore(platform.backend, model.attention_specs, platform.kv_dtype, settings, context_length)
    if store.capacity_tokens < context_length:
        if settings.max_model_len:
            holds = f"the KV cache holds only {store.capacity_tokens} tokens"
            raise StartupError(f"setting max_model_len: is {context_length}, but {holds}")
        logger.warning("The KV cache limits the context to %d tokens", store.capacity_tokens)
        context_length = store.capacity_tokens
    # A jump rolls a few tokens back, and their windows must still be there.
    pools = [
        PagePool(len(pool.pages), window and window + MAX_RESPELLED_TOKENS)
        for pool, window in zip(store.pools, store.windows, strict=True)
    ]
    runner = Runner(model, store, platform, settings.max_running)
    cache = KVCache(pools, settings.page_size, settings.prefix_cache)
    logger.info(
        "Loaded %s on %s: a context of %d tokens, and %s KV for %d",
        *(settings.model, platform.backend.device, context_length, platform.kv_dtype),
        pools[0].num_pages * settings.page_size,
    )
    return LoadedModel(config, tokenizer, platform, runner, cache, context_length)
