"""Turning the recorded bytes of a stream into a reply, or into the reason why it doesn't count."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import msgspec

from radixserve.handler.cli.bench.workloads import Request

Read = tuple[float, bytes]  # when, and what
_GOOD_ENDINGS = (None, "stop", "length", "tool_calls")


@dataclass
class TimedReply:
    """Times are `time.perf_counter()` readings."""

    sent_at: float
    ended_at: float = 0.0
    chunk_times: list[float] = field(default_factory=list)  # of the chunks that had text
    prompt_tokens: int = 0
    cached_tokens: int | None = None
    output_tokens: int = 0
    error: str | None = None
    reusable_tokens: int = 0  # of the prompt: the prompt and the reply of the turn before
    content: list[str] = field(default_factory=list)  # of a chat, in pieces
    reasoning: list[str] = field(default_factory=list)


class _Delta(msgspec.Struct):
    content: Any = None
    reasoning: Any = None
    reasoning_content: Any = None
    tool_calls: Any = None


class _Choice(msgspec.Struct):
    text: str | None = None
    delta: _Delta | None = None
    finish_reason: str | None = None

    def has_text(self) -> bool:
        return any((self.text, *msgspec.structs.astuple(self.delta or _Delta())))


class _PromptDetails(msgspec.Struct):
    cached_tokens: int | None = None


class _Usage(msgspec.Struct):
    prompt_tokens: int
    completion_tokens: int
    prompt_tokens_details: _PromptDetails | None = None


class _Event(msgspec.Struct):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None


class _VectorUsage(msgspec.Struct):
    prompt_tokens: int


class _Vectors(msgspec.Struct):
    data: list[msgspec.Raw]
    usage: _VectorUsage


def excerpt(data: bytes) -> str:
    """Some of what a server said, on one line and safe to print."""
    text = " ".join(data[:300].decode(errors="replace").split())
    return "".join(character if character.isprintable() else "?" for character in text)


def parse_reply(request: Request, sent_at: float, reads: Sequence[Read]) -> TimedReply:
    reply = TimedReply(sent_at, ended_at=reads[-1][0] if reads else sent_at)
    problem = _read_vectors(reply, reads, len(request.texts)) if request.texts else _read_stream(reply, reads)
    reply.error = problem or find_shortfall(request, reply)
    return reply


def find_shortfall(request: Request, reply: TimedReply) -> str | None:
    """Say how the server did less than it was asked, if it did."""
    if reply.prompt_tokens < request.min_prompt_tokens:
        return f"the server counted {reply.prompt_tokens} of the prompt's {request.min_prompt_tokens} tokens"
    if reply.output_tokens > request.max_tokens:
        return f"the reply has {reply.output_tokens} tokens, more than max_tokens ({request.max_tokens})"
    if request.ignore_eos and reply.output_tokens < request.max_tokens:
        return (
            f"the reply has {reply.output_tokens} of {request.max_tokens} tokens: "
            "the server disregards ignore_eos, or its context is too short"
        )
    return None


def _read_vectors(reply: TimedReply, reads: Sequence[Read], count: int) -> str | None:
    body = b"".join(data for _, data in reads)
    try:
        vectors = msgspec.json.decode(body, type=_Vectors)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        return f"unreadable embeddings ({error}): {excerpt(body)}"
    reply.prompt_tokens = vectors.usage.prompt_tokens
    return None if len(vectors.data) == count else f"the reply has {len(vectors.data)} of {count} embeddings"


def _read_stream(reply: TimedReply, reads: Sequence[Read]) -> str | None:
    """Fill in `reply`, and return what is wrong with the stream."""
    events = list(_events(reads))
    if not events:
        body = b"".join(data for _, data in reads)
        return f"the reply is not an event stream: {excerpt(body) or 'it is empty'}"
    usage, finished = None, False
    for arrived_at, data in events:
        if data == b"[DONE]":
            finished = True
            continue
        try:
            event = msgspec.json.decode(data, type=_Event)
        except (msgspec.DecodeError, UnicodeDecodeError) as error:
            return f"unreadable event ({error}): {excerpt(data)}"
        if event.error:
            return f"the server reported an error: {excerpt(data)}"
        usage = event.usage or usage
        for choice in event.choices or ():
            if (choice.finish_reason or None) not in _GOOD_ENDINGS:
                return f"the reply ended with {choice.finish_reason!r}"
            finished = finished or bool(choice.finish_reason)
            if (delta := choice.delta) and delta.content:
                reply.content.append(str(delta.content))
            if delta and (thought := delta.reasoning_content or delta.reasoning):
                reply.reasoning.append(str(thought))
            # Events that arrive together are one chunk: as gaps of zero they would flatter the latency.
            if choice.has_text() and arrived_at not in reply.chunk_times[-1:]:
                reply.chunk_times.append(arrived_at)
    if not finished:
        return "the stream broke off before its end"
    if usage is None:
        return "the stream has no usage: the server must support stream_options.include_usage"
    reply.prompt_tokens, reply.output_tokens = usage.prompt_tokens, usage.completion_tokens
    if usage.prompt_tokens_details:
        reply.cached_tokens = usage.prompt_tokens_details.cached_tokens
    return None


def _events(reads: Sequence[Read]) -> Iterator[Read]:
    """Each `data:` line's payload, with the time of the read that completed it."""
    pending = b""
    for arrived_at, data in [*reads, *((at, b"\n") for at, _ in reads[-1:])]:
        *lines, pending = (pending + data).split(b"\n")
        for line in lines:
            if line.startswith(b"data:") and (payload := line[5:].strip()):
                yield arrived_at, payload
