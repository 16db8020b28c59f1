"""Builds the drafter that `speculative.method` names."""

from dataclasses import replace

from radixserve.engine.models.interface import LanguageModel
from radixserve.engine.multimodal.source import ModelSource
from radixserve.engine.runner.forward import ForwardPass
from radixserve.engine.runner.kv_store import KVStore
from radixserve.engine.runner.platform import Platform
from radixserve.engine.runner.sampler import Sampler
from radixserve.engine.runner.self_check import check_graphs, check_kernels
from radixserve.engine.speculation.draft_model import DraftModelDrafter
from radixserve.engine.speculation.drafter import Drafter
from radixserve.engine.speculation.lookahead import LookaheadDrafter
from radixserve.engine.speculation.lookup import NgramDrafter
from radixserve.engine.types.errors import StartupError
from radixserve.engine.types.settings import LoraSettings, Settings, SpeculativeSettings

_DRAFT_KV_SHARE = 0.15


def create_drafter(
    settings: Settings,
    source: ModelSource,
    target: LanguageModel,
    platform: Platform,
    sampler: Sampler,
    memory_share: float,
) -> Drafter | None:
    options = settings.speculative
    match options.method:
        case "none":
            return None
        case "ngram":
            return NgramDrafter(options.max_nodes, shares_between_requests=settings.prefix_cache)
        case "lookahead":
            return LookaheadDrafter(
                options.lookahead_window, options.lookahead_ngram, options.lookahead_guesses
            )
        case "draft":
            return _load_draft_model(settings, source, platform, sampler, memory_share)
        case _:
            from radixserve.engine.speculation.heads.loading import load_head

            return load_head(source, target, platform.capture)


def _load_draft_model(
    settings: Settings, target: ModelSource, platform: Platform, sampler: Sampler, memory_share: float
) -> Drafter:
    name, max_nodes = settings.speculative.model or "", settings.speculative.max_nodes
    settings = replace(
        settings,
        model=name,
        revision=None,
        max_model_len=None,
        speculative=SpeculativeSettings(),
        lora=LoraSettings(),
    )
    source = ModelSource(settings, max_context=target.context_length)
    own, theirs = source.tokenizer.pretrained.get_vocab(), target.tokenizer.pretrained.get_vocab()
    if different := [piece for piece, token_id in own.items() if theirs.get(piece, token_id) != token_id]:
        mismatch = (
            f"{different[0]!r} is token {own[different[0]]} there and {theirs[different[0]]} in the target"
        )
        raise StartupError(f"setting speculative.model: {name} has another tokenizer: {mismatch}")
    length = source.context_length
    model = source.load(platform.backend)
    store = KVStore(
        platform.backend,
        model.mixer_specs,
        platform.kv_dtype,
        settings,
        length,
        _DRAFT_KV_SHARE * memory_share,
    )
    model.bind(store.layer_caches)
    forward = ForwardPass(model, store, platform.capture)
    length = min(length, store.capacity_tokens)
    if platform.self_check:
        check_kernels(forward, settings)
        check_graphs(forward, length)
    return DraftModelDrafter(forward, platform.max_batch_tokens, length, sampler.draw, max_nodes)
