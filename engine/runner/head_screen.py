"""Which models get a 5-bit copy of their output head, with which greedy decoding reads less memory."""

from radixserve.engine.models.config import ModelConfig
from radixserve.engine.models.decoder import Decoder
from radixserve.engine.models.interface import LanguageModel
from radixserve.engine.runner.platform import Platform
from radixserve.engine.types.settings import Settings
from radixserve.kernels.formats.codes import SCREEN_FORMAT, SCREEN_SPAN
from radixserve.kernels.interface import GreedyLogits

_LEAST_BYTES = 2**22  # a smaller head stays in the processor's caches


def screen_bytes(config: ModelConfig, settings: Settings, platform: Platform) -> int:
    """The size of the copy, or 0 if there is to be none. The back end may still refuse a head of codes."""
    family = config.family if config.generates and not config.has_encoder else None
    if not (platform.make_greedy_logits and family) or settings.quantization not in ("none", "int8"):
        return 0
    if family.logit_cap or family.logit_divisor <= 0:  # the largest logit must stay the only largest
        return 0
    hidden_size = config.pretrained.hidden_size
    if hidden_size % SCREEN_SPAN:
        return 0
    size = int(config.vocab_size * hidden_size * SCREEN_FORMAT.bytes_per_weight)
    return size if _LEAST_BYTES <= size <= settings.max_head_screen_bytes else 0


def screen_head(model: LanguageModel, settings: Settings, platform: Platform) -> GreedyLogits | None:
    make = platform.make_greedy_logits if screen_bytes(model.config, settings, platform) else None
    return model.greedy_logits(make) if make and isinstance(model, Decoder) else None
