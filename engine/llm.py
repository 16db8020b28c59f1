"""A model in this process, without a server."""

import itertools
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress, TextColumn

from radixserve.engine.audio.listener import Transcription
from radixserve.engine.core.interface import STEP_SECONDS
from radixserve.engine.distributed.interface import create_engine
from radixserve.engine.requests.request import Request
from radixserve.engine.text.roles import check_roles
from radixserve.engine.types.data import Data, TextData, TextPair, TokenData
from radixserve.engine.types.data import Prompt as AnyPrompt
from radixserve.engine.types.errors import RequestError
from radixserve.engine.types.outputs import FinishReason, RequestStreamOutput, TokenLogprob, Usage
from radixserve.engine.types.params import SamplingParams
from radixserve.engine.types.settings import parse_settings
from radixserve.engine.types.tasks import PoolingParams, check_task

Prompt = str | Sequence[int]
Conversation = Sequence[Mapping[str, Any]]
Params = SamplingParams | Sequence[SamplingParams] | None


@dataclass
class Reply:
    text: str = ""
    token_ids: list[int] = field(default_factory=list)
    logprobs: list[TokenLogprob] = field(default_factory=list)
    finish_reason: FinishReason | None = None


@dataclass
class Completion:
    """All that one prompt gave. `text` and `token_ids` are those of its first choice."""

    prompt_token_ids: list[int]
    choices: list[Reply]
    prompt_logprobs: list[TokenLogprob] | None = None
    usage: Usage | None = None
    error: str | None = None  # why generation broke off, if it did
    warnings: list[str] = field(default_factory=list)  # the keywords of its schema that weren't enforced
    _vector: NDArray[np.float32] | None = field(default=None, repr=False, compare=False, init=False)

    @property
    def text(self) -> str:
        return self.choices[0].text

    @property
    def token_ids(self) -> list[int]:
        return self.choices[0].token_ids


def gather(completion: Completion, output: RequestStreamOutput) -> None:
    """Add one message of a request's stream to its completion."""
    for delta in output.choices:
        reply = completion.choices[delta.index]
        reply.token_ids[len(reply.token_ids) - delta.num_replaced_tokens :] = delta.token_ids
        reply.text += delta.text
        reply.logprobs += map(_with_tuple, delta.logprobs or ())
        reply.finish_reason = delta.finish_reason
    if output.prompt_logprobs:
        completion.prompt_logprobs = [*map(_with_tuple, output.prompt_logprobs)]
    if output.vector is not None:
        completion._vector = output.vector
    completion.usage, completion.error = output.usage, output.error


def _with_tuple(entry: TokenLogprob) -> TokenLogprob:
    return replace(entry, top_logprobs=tuple(entry.top_logprobs))


def _as_list(value: Any) -> Any:
    """Token ids often come as arrays, tensors or NumPy's integers."""
    if hasattr(value, "tolist") and not isinstance(value, str):
        return value.tolist()
    return [_as_list(item) for item in value] if isinstance(value, list | tuple) else value


def _to_data(prompts: Prompt | Sequence[Prompt]) -> list[list[Data]]:
    prompts = _as_list(prompts)
    is_single = isinstance(prompts, str) or (len(prompts) > 0 and isinstance(prompts[0], int))
    listed: Sequence[Any] = [prompts] if is_single else prompts
    return [[TextData(each) if isinstance(each, str) else TokenData(each)] for each in listed]


@contextmanager
def _naming_row(index: int, num_rows: int) -> Iterator[None]:
    try:
        yield
    except RequestError as error:
        if num_rows == 1:
            raise
        raise type(error)(
            error.field, f"{error.message} (row {index} of {num_rows}, counting from 0)"
        ) from None


class LLM:
    """A model in this process. Keyword arguments are settings, as in docs/settings.md."""

    def __init__(self, model: str | os.PathLike[str], **settings: Any) -> None:
        self._engine = create_engine(parse_settings({"model": os.fspath(model), **settings}))
        self._request_ids = map(str, itertools.count())

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        params: Params = None,
        *,
        cache_salt: str | None = None,
        progress: bool = True,
    ) -> list[Completion]:
        """Continue a prompt (text or token ids) or a list of them, with one `params` or one for each."""
        return self._run(_to_data(prompts), params, cache_salt, progress)

    def chat(
        self,
        messages: Conversation | Sequence[Conversation],
        params: Params = None,
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        cache_salt: str | None = None,
        progress: bool = True,
    ) -> list[Completion]:
        """Reply to a conversation (a list of messages) or a list of them. docs/images.md shows images."""
        check_task("chat", self._engine.abilities.tasks)
        listed: Sequence[Any] = [messages] if messages and isinstance(messages[0], Mapping) else messages
        tokenizer, data = self._engine.tokenizer, []
        for index, each in enumerate(listed):
            with _naming_row(index, len(listed)):
                data.append(tokenizer.render_chat(each, tools, template_kwargs=chat_template_kwargs))
                check_roles(each, str(tokenizer.pretrained.chat_template), data[-1])
        return self._run(data, params, cache_salt, progress)

    def embed(
        self,
        texts: Prompt | Sequence[Prompt],
        *,
        dimensions: int | None = None,
        prompt_name: str | None = None,
        truncate_prompt_tokens: int | None = None,
        progress: bool = True,
    ) -> NDArray[np.float32]:
        """A row for each text."""
        return self._pool(
            _to_data(texts), PoolingParams("embed", truncate_prompt_tokens, dimensions, prompt_name), progress
        )

    def rerank(
        self,
        query: str,
        documents: Sequence[str],
        *,
        truncate_prompt_tokens: int | None = None,
        progress: bool = True,
    ) -> list[float]:
        """Each document's score, in the order given."""
        pairs = [
            [TextPair(query, each)] for each in ([documents] if isinstance(documents, str) else documents)
        ]
        return self._pool(pairs, PoolingParams("rerank", truncate_prompt_tokens), progress).ravel().tolist()

    def classify(
        self,
        texts: Prompt | Sequence[Prompt],
        *,
        truncate_prompt_tokens: int | None = None,
        progress: bool = True,
    ) -> list[dict[str, float]]:
        """For each text, the probability of each label."""
        rows = self._pool(_to_data(texts), PoolingParams("classify", truncate_prompt_tokens), progress)
        return [dict(zip(self._engine.abilities.labels, row, strict=True)) for row in rows.tolist()]

    def transcribe(
        self,
        audio: bytes | str | os.PathLike[str],
        params: SamplingParams | None = None,
        *,
        language: str | None = None,
        prompt: str | None = None,
        translate: bool = False,
        timestamps: bool = False,
    ) -> Transcription:
        """`audio` is a file, or its content. Without `params`, decoding is greedy."""
        check_task("transcribe", self._engine.abilities.tasks)
        listener = self._engine.abilities.listener
        assert listener is not None
        content = audio if isinstance(audio, bytes) else Path(audio).read_bytes()
        task: Any = "translate" if translate else "transcribe"
        windows = listener.transcribe(
            content, params or SamplingParams(temperature=0), task, language, prompt, timestamps
        )
        try:
            window, own = next(windows)
            while True:
                window, own = windows.send(self._run_or_raise([window], own, False)[0].token_ids)
        except StopIteration as end:
            return cast(Transcription, end.value)

    def _pool(
        self, prompts: Sequence[AnyPrompt], params: PoolingParams, progress: bool
    ) -> NDArray[np.float32]:
        return np.array([each._vector for each in self._run_or_raise(prompts, params, progress)], np.float32)

    def _run_or_raise(self, prompts: Sequence[AnyPrompt], params: Any, progress: bool) -> list[Completion]:
        completions = self._run(prompts, params, None, progress)
        for index, each in enumerate(completions):
            if each.error:
                raise RuntimeError(f"row {index} has failed: {each.error}")
        return completions

    def _run(
        self, prompts: Sequence[AnyPrompt], params: Any, cache_salt: str | None, progress: bool
    ) -> list[Completion]:
        if not isinstance(params, Sequence):
            params = [params or SamplingParams()] * len(prompts)
        if len(params) != len(prompts):
            raise RequestError("params", f"there are {len(params)} for {len(prompts)} prompts")
        # All are checked before any runs, so that a bad prompt costs no work.
        requests: list[Request] = []
        for index, (prompt, each) in enumerate(zip(prompts, params, strict=True)):
            # Siblings share their grammar's time limits and fail together, but each row stands alone.
            sibling = (
                requests[-1]
                if index and each is params[index - 1] and not requests[-1].params.grammar
                else None
            )
            with _naming_row(index, len(prompts)):
                requests.append(
                    self._engine.prepare(next(self._request_ids), prompt, each, cache_salt, "", sibling)
                )
        completions = {
            request.request_id: Completion(
                request.given_ids, [Reply() for _ in range(request.params.n)], warnings=request.warnings
            )
            for request in requests
        }
        try:
            for request in requests:
                self._engine.add(request)
            self._run_to_end(completions, progress)
        finally:  # after Ctrl-C, the engine must be usable again
            for request_id in completions:
                self._engine.cancel(request_id)
        return list(completions.values())

    def _run_to_end(self, completions: dict[str, Completion], progress: bool) -> None:
        columns = (*Progress.get_default_columns(), MofNCompleteColumn(), TextColumn("{task.fields[speed]}"))
        with Progress(*columns, console=Console(stderr=True), disable=not progress) as bar:
            task = bar.add_task("Generating", total=len(completions), speed="")
            num_tokens = 0
            while self._engine.has_work:
                num_finished = 0
                for output in self._engine.step(STEP_SECONDS):
                    gather(completions[output.request_id], output)
                    num_tokens += sum(len(delta.token_ids) for delta in output.choices)
                    num_finished += not output.choices
                speed = num_tokens / max(bar.tasks[task].elapsed or 0, 1e-3)
                bar.update(task, advance=num_finished, speed=f"{speed:,.0f} tokens/s")
