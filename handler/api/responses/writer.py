"""A response as OpenAI's clients read it, whole or as events."""

import secrets
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from msgspec import Raw

from radixserve.handler.api.blocks.history import pack_reasoning
from radixserve.handler.api.blocks.writer import Block, BlockWriter, named_event
from radixserve.handler.api.core.errors import ApiError
from radixserve.handler.api.core.events import ChoiceUpdate, ReplyUsage
from radixserve.handler.api.core.json_text import JsonObject
from radixserve.handler.api.openai.chat import logprob_json
from radixserve.handler.api.openai.errors import error_json
from radixserve.handler.api.openai.writer import encoded
from radixserve.handler.api.responses.history import item_id
from radixserve.handler.api.responses.schema import ResponsesBody
from radixserve.handler.api.responses.tools import Callee

# By an item's type: the prefix of its id, the name of its events, and the field that holds what they add.
_ITEMS = {
    "reasoning": ("rs", "reasoning_text", "text"),
    "message": ("msg", "output_text", "text"),
    "function_call": ("fc", "function_call_arguments", "arguments"),
    "custom_tool_call": ("ctc", "custom_tool_call_input", "input"),
}
# The fields that a response must have, for one that can't repeat the request's.
_NO_ECHO: JsonObject = {"tools": [], "tool_choice": "auto", "parallel_tool_calls": True}


class ResponseWriter(BlockWriter):
    def __init__(
        self,
        model_name: str,
        body: ResponsesBody,
        echo: JsonObject,
        callees: Mapping[str, Callee],
        notes: Sequence[str],
        on_finish: Callable[[JsonObject], None],
    ) -> None:
        """`echo` has the fields of the request that a response repeats."""
        super().__init__(f"resp_{secrets.token_hex(16)}", body.stream, notes)
        self._envelope: JsonObject = {
            "id": self.reply_id,
            "object": "response",
            "created_at": int(time.time()),
            "model": model_name,
            "output": [],
            "error": None,
            "incomplete_details": None,
            "usage": None,
        }
        self._echo = echo
        self._callees = callees
        self._on_finish = on_finish
        self._packs_reasoning = "reasoning.encrypted_content" in body.include
        self._output: list[JsonObject] = []
        self._logprobs: list[Raw] = []
        self._num_sent_logprobs = self._num_events = 0

    def stream(self, updates: Iterable[ChoiceUpdate], usage: ReplyUsage | None) -> Iterator[bytes]:
        return super().stream(map(self._note_logprobs, updates), usage)

    def whole(self, updates: Iterable[ChoiceUpdate], usage: ReplyUsage) -> Iterator[bytes]:
        return super().whole(map(self._note_logprobs, updates), usage)

    def frame(self, event: JsonObject) -> bytes:
        self._num_events += 1
        return named_event({**event, "sequence_number": self._num_events - 1})

    def begin(self) -> Iterator[JsonObject]:
        for kind in ("response.created", "response.in_progress"):
            yield {"type": kind, "response": self._response(status="in_progress")}

    def open(self, block: Block) -> Iterator[JsonObject]:
        item = self._empty_item(block)
        item |= {"id": item_id(_ITEMS[item["type"]][0], self.reply_id, block.index), "status": "in_progress"}
        self._output.append(item)
        yield {"type": "response.output_item.added", "output_index": block.index, "item": item}
        if block.kind != "call":
            yield self._event(block, "content_part.added", part=_part(block, "", []))

    def extend(self, block: Block, piece: str) -> Iterator[JsonObject]:
        fields: JsonObject = {}
        if block.kind == "text":
            fields["logprobs"] = self._logprobs[self._num_sent_logprobs :]
            self._num_sent_logprobs = len(self._logprobs)
        yield self._event(block, f"{_ITEMS[self._output[-1]['type']][1]}.delta", delta=piece, **fields)

    def close(self, block: Block, is_cut: bool) -> Iterator[JsonObject]:
        item, text = self._output[-1], block.content.getvalue()
        _, events, field = _ITEMS[item["type"]]
        done: JsonObject = {field: text}
        if block.kind == "text":
            done["logprobs"] = self._logprobs
            if self._num_sent_logprobs < len(self._logprobs):  # of last tokens that have no text
                yield from self.extend(block, "")
        yield self._event(block, f"{events}.done", **done)
        if block.kind == "call":
            item[field] = text
        else:
            item["content"] = [_part(block, text, self._logprobs)]
            yield self._event(block, "content_part.done", part=item["content"][0])
        if block.kind == "reasoning" and self._packs_reasoning:
            item["encrypted_content"] = pack_reasoning(text)
        item["status"] = "incomplete" if is_cut else "completed"
        yield {"type": "response.output_item.done", "output_index": block.index, "item": item}

    def finish(self, last: ChoiceUpdate, usage: ReplyUsage) -> JsonObject:
        ending: JsonObject = {"status": "completed", "completed_at": int(time.time())}
        if last.finish_reason == "length":
            ending = {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
        counts = {
            "input_tokens": usage.prompt_tokens,
            "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": usage.reasoning_tokens},
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
        }
        response = self._response(output=self._output, usage=counts, **ending)
        self._on_finish(response)
        return response

    def end(self, reply: JsonObject) -> Iterator[JsonObject]:
        yield {"type": f"response.{reply['status']}", "response": reply}

    def fail(self, error: ApiError) -> bytes:
        """The SDK raises at the first event's `error`, and Codex reads only the second. Both are short."""
        details = {"code": error.code, "message": error.message, "param": error.field}
        code = "server_error" if error.status >= 500 else "invalid_prompt"
        failed = {"status": "failed", "error": {"code": code, "message": error.message}}
        events = (
            {"type": "error", **details, **error_json(error), "status": error.status},
            {"type": "response.failed", "response": self._envelope | _NO_ECHO | failed},
        )
        return b"".join(
            named_event({**event, "sequence_number": number})
            for number, event in enumerate(events, start=self._num_events)
        )

    def _response(self, **fields: object) -> JsonObject:
        return {**self._envelope, **self._echo, **self.warning_fields(), **fields}

    def _note_logprobs(self, update: ChoiceUpdate) -> ChoiceUpdate:
        self._logprobs += (encoded(logprob_json(entry)) for entry in update.logprobs)
        return update

    def _empty_item(self, block: Block) -> JsonObject:
        if block.kind == "reasoning":
            return {"type": "reasoning", "summary": [], "content": []}
        if block.kind == "text":
            return {"type": "message", "role": "assistant", "content": []}
        callee = self._callees[block.name]
        kind = "custom_tool_call" if callee.is_custom else "function_call"
        item = {"type": kind, "call_id": f"call_{block.call_id}", "name": callee.name, _ITEMS[kind][2]: ""}
        return item | ({"namespace": callee.namespace} if callee.namespace else {})

    def _event(self, block: Block, name: str, **fields: object) -> JsonObject:
        place = {"item_id": self._output[-1]["id"], "output_index": block.index}
        inner_place = {} if block.kind == "call" else {"content_index": 0}
        return {"type": f"response.{name}", **place, **inner_place, **fields}


def _part(block: Block, text: str, logprobs: list[Raw]) -> JsonObject:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": text}
    return {"type": "output_text", "text": text, "annotations": [], "logprobs": logprobs}
