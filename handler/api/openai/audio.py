"""/audio/transcriptions and /audio/translations, whose requests are multipart forms."""

import time
import uuid
from functools import partial
from typing import TYPE_CHECKING, Annotated, Literal

import msgspec
from msgspec import Meta

from radixserve.engine.types.errors import RequestError
from radixserve.engine.types.params import SamplingParams
from radixserve.handler.api.core.body import parse
from radixserve.handler.api.core.collection import Collection
from radixserve.handler.api.core.json_text import JsonObject
from radixserve.handler.api.core.route import Call, Task
from radixserve.handler.api.core.transport import HttpReply
from radixserve.handler.api.openai.schema import MAX_DEADLINE_SECONDS

if TYPE_CHECKING:
    from radixserve.engine.audio.listener import Transcription

AudioTask = Literal["transcribe", "translate"]
_UNSUPPORTED = (
    *("include", "chunking_strategy", "known_speaker_names", "known_speaker_references"),  # OpenAI's
    *("max_completion_tokens", "n", "top_p", "top_k", "min_p", "to_language", "hotwords"),  # vLLM's
    *("frequency_penalty", "presence_penalty", "repetition_penalty"),
)


class _Form(msgspec.Struct):
    language: str | None = None
    prompt: str | None = None
    response_format: Literal["json", "text", "verbose_json", "srt", "vtt"] = "json"
    timestamp_granularities: Literal["segment"] = "segment"
    temperature: float = 0.0
    seed: int | None = None
    stream: bool = False
    use_beam_search: bool = False
    best_of: int | None = None
    length_penalty: float | None = None
    priority: int = 0
    deadline_seconds: Annotated[float, Meta(gt=0, le=MAX_DEADLINE_SECONDS)] | None = None


def listen(task: AudioTask, call: Call) -> Task:
    form, listener = _read_form(call), call.engine.abilities.listener
    assert listener is not None
    shared = ("temperature", "seed", "use_beam_search", "best_of", "length_penalty", "priority")
    params = SamplingParams(**{name: getattr(form, name) for name in shared})
    timestamps = form.response_format not in ("json", "text")
    windows = listener.transcribe(
        bytes(call.request.form["file"]), params, task, form.language, form.prompt, timestamps
    )
    reply_id, reply = f"audio-{uuid.uuid4().hex}", HttpReply()
    if "json" not in form.response_format:
        reply.content_type = "text/plain; charset=utf-8"

    def go_on(done: Collection | None) -> Collection | list[bytes]:
        try:
            window, own = windows.send(done.token_ids[reply_id]) if done else next(windows)
        except StopIteration as end:
            return [_spell(end.value, task, form.response_format)]
        request = call.engine.prepare(reply_id, window, own, None, call.tenant)
        return Collection(reply_id, reply, go_on, requests={reply_id: request})

    return Task(partial(go_on, None), False, "working", 1, form.deadline_seconds)


def _read_form(call: Call) -> _Form:
    if "file" not in call.request.form:
        raise RequestError("file", "is required: send a multipart form with the recording in this field")
    fields = {
        name.removesuffix("[]"): bytes(value).decode(errors="replace")
        for name, value in call.request.form.items()
        if name != "file" and value
    }
    form = parse(fields, _Form, strict=False)
    for name in fields:
        if name.partition("[")[0] in _UNSUPPORTED or (name == "stream" and form.stream):
            raise RequestError(name[:100], "is not supported by this server")
    return form


def _spell(result: "Transcription", task: AudioTask, response_format: str) -> bytes:
    if response_format == "text":
        return f"{result.text}\n".encode()
    if response_format in ("srt", "vtt"):
        return _subtitles(result, response_format).encode()
    reply: JsonObject = {
        "text": result.text,
        "usage": {"type": "duration", "seconds": round(result.duration)},
    }
    if response_format == "verbose_json":
        segments = [
            {"id": index, "start": each.start, "end": each.end, "text": each.text, "tokens": each.token_ids}
            for index, each in enumerate(result.segments)
        ]
        reply |= {
            "task": task,
            "language": result.language,
            "duration": result.duration,
            "segments": segments,
        }
    return msgspec.json.encode(reply) + b"\n"


def _subtitles(result: "Transcription", kind: str) -> str:
    def clock(seconds: float) -> str:
        whole, milliseconds = divmod(round(seconds * 1000), 1000)
        return (
            f"{time.strftime('%H:%M:%S', time.gmtime(whole))}{',' if kind == 'srt' else '.'}{milliseconds:03}"
        )

    cues = ["WEBVTT\n"] if kind == "vtt" else []
    for number, each in enumerate((each for each in result.segments if each.text.strip()), 1):
        text = " ".join(each.text.replace("-->", "->").split())  # neither may stand in a cue
        cues.append(f"{number}\n{clock(each.start)} --> {clock(each.end)}\n{text}\n")
    return "\n".join(cues) + "\n"
