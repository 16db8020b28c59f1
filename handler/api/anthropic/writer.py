"""A reply as Anthropic's clients read it, whole or as events."""

import secrets
from collections.abc import Iterator, Sequence

from radixserve.handler.api.anthropic.errors import error_json
from radixserve.handler.api.anthropic.schema import MessagesBody
from radixserve.handler.api.blocks.history import pack_reasoning
from radixserve.handler.api.blocks.writer import Block, BlockWriter, named_event
from radixserve.handler.api.core.errors import ApiError
from radixserve.handler.api.core.events import ChoiceUpdate, ReplyUsage
from radixserve.handler.api.core.json_text import JsonObject, decode_json
from radixserve.handler.api.core.route import Call

_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}
_SIGNATURE = "radixserve"  # there is nothing to verify, but clients drop a block whose signature is empty


class MessageWriter(BlockWriter):
    def __init__(self, call: Call, body: MessagesBody, notes: Sequence[str]) -> None:
        super().__init__(f"msg_{secrets.token_hex(16)}", body.stream, notes)
        self._model_name = call.model_name
        self._max_model_len = call.engine.max_model_len
        self._hides_thinking = body.thinking is not None and body.thinking.display == "omitted"
        self._content: list[JsonObject] = []

    def begin(self) -> Iterator[JsonObject]:
        """How much of the prompt was cached is known only at the end, whose usage replaces this."""
        usage = {"input_tokens": self.num_prompt_tokens, "output_tokens": 0}
        yield {"type": "message_start", "message": self._message([], None, None, usage)}

    def open(self, block: Block) -> Iterator[JsonObject]:
        empty: JsonObject = {"type": "text", "text": ""}
        if block.kind == "reasoning":
            empty = {"type": "thinking", "thinking": "", "signature": ""}
        elif block.kind == "call":
            empty = {"type": "tool_use", "id": f"toolu_{block.call_id}", "name": block.name, "input": {}}
        self._content.append(empty)
        yield {"type": "content_block_start", "index": block.index, "content_block": empty}

    def extend(self, block: Block, piece: str) -> Iterator[JsonObject]:
        if not (block.kind == "reasoning" and self._hides_thinking):
            yield _delta(block, *_DELTAS[block.kind], piece)

    def close(self, block: Block, is_cut: bool) -> Iterator[JsonObject]:
        text, content = block.content.getvalue(), self._content[-1]
        if block.kind == "text":
            content["text"] = text
        elif block.kind == "reasoning":
            shown, signature = ("", pack_reasoning(text)) if self._hides_thinking else (text, _SIGNATURE)
            content |= {"thinking": shown, "signature": signature}
            yield _delta(block, "signature_delta", "signature", signature)
        elif not self.streams:
            content["input"] = self._input(block.name, text)
        yield {"type": "content_block_stop", "index": block.index}

    def finish(self, last: ChoiceUpdate, usage: ReplyUsage) -> JsonObject:
        reason = "stop_sequence" if last.stop_string else "end_turn"
        if last.finish_reason == "tool_calls":
            reason = "tool_use"
        elif last.finish_reason == "length":
            is_full = usage.prompt_tokens + usage.completion_tokens >= self._max_model_len
            reason = "model_context_window_exceeded" if is_full else "max_tokens"
        counts = {
            "input_tokens": usage.prompt_tokens - usage.cached_tokens,
            "cache_read_input_tokens": usage.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": usage.completion_tokens,
            "output_tokens_details": {"thinking_tokens": usage.reasoning_tokens},
        }
        stop_string = last.stop_string if reason == "stop_sequence" else None
        return self._message(self._content, reason, stop_string, counts)

    def end(self, reply: JsonObject) -> Iterator[JsonObject]:
        delta = {name: reply[name] for name in ("stop_reason", "stop_sequence")}
        yield {"type": "message_delta", "delta": delta, "usage": reply["usage"]}
        yield {"type": "message_stop"}

    def fail(self, error: ApiError) -> bytes:
        return named_event({**error_json(error), "status": error.status})

    def _message(
        self, content: list[JsonObject], reason: str | None, stop_string: str | None, usage: JsonObject
    ) -> JsonObject:
        return {
            "id": self.reply_id,
            "type": "message",
            "role": "assistant",
            "model": self._model_name,
            "content": content,
            "stop_reason": reason,
            "stop_sequence": stop_string,
            "usage": usage,
            **self.warning_fields(),
        }

    def _input(self, name: str, arguments: str) -> JsonObject:
        """It has to be an object, which arguments that were cut short are not."""
        try:
            decoded: JsonObject = decode_json(arguments or "{}", JsonObject)
        except ValueError:
            self.warnings = [*self.warnings, f"the input of {name} is not a whole JSON object: {arguments}"]
            return {}
        return decoded


def _delta(block: Block, kind: str, name: str, value: str) -> JsonObject:
    return {"type": "content_block_delta", "index": block.index, "delta": {"type": kind, name: value}}
