"""The prompts that an operator wants cached and pinned from the start."""

import logging
import math
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from radixserve.engine.cache.pins import Pins
from radixserve.engine.core.interface import AnyEngine
from radixserve.engine.text.tokenizer import Tokenizer
from radixserve.engine.types.data import Data, TextData, TokenData
from radixserve.engine.types.errors import RequestError, StartupError
from radixserve.engine.types.params import SamplingParams

logger = logging.getLogger(__name__)

_USED_KEYS = {"prompt", "messages", "tools", "cache_salt", "tenant"}


class WarmPrompt(NamedTuple):
    place: str  # for messages
    data: list[Data]
    cache_salt: str | None
    tenant: str


def warm_cache(path: Path, engine: AnyEngine, pins: Pins) -> None:
    for place, data, cache_salt, tenant in read_warm_prompts(path, engine.tokenizer):
        try:
            request = engine.prepare(place, data, SamplingParams(max_tokens=0), cache_salt, tenant)
        except RequestError as error:
            raise StartupError(f"{place}: {error}") from None
        engine.add(request)
        while engine.has_work:
            if errors := [output.error for output in engine.step() if output.error]:
                raise StartupError(f"{place}: {errors[0]}")
        if not pins.pin(request.salt, request.cache_keys(), math.inf, tenant, request.boundaries):
            logger.warning("%s is cached but not pinned: pinning.share is used up", place)


def read_warm_prompts(path: Path, tokenizer: Tokenizer) -> Iterator[WarmPrompt]:
    from radixserve.engine.text.prompt_file import PromptFileError, read_prompt_file  # needs msgspec

    try:
        lines, keys = read_prompt_file(path)
    except PromptFileError as error:
        raise StartupError(f"setting pinning.warm_prompts: {error}") from None
    if unused := keys - _USED_KEYS:
        logger.warning("Ignoring these keys in %s: %s", path, sorted(unused))
    for number, line in lines.items():
        place = f"setting pinning.warm_prompts: {path}, line {number}"
        data: list[Data] = [
            TextData(line.prompt) if isinstance(line.prompt, str) else TokenData(line.prompt or ())
        ]
        if line.messages:
            try:
                data = tokenizer.render_chat(line.messages, line.tools, add_generation_prompt=False)
            except RequestError as error:
                raise StartupError(f"{place}: {error}") from None
        yield WarmPrompt(place, data, line.cache_salt, line.tenant or "")
