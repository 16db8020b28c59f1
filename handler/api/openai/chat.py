"""The /chat/completions endpoint."""

import secrets
from dataclasses import replace

from radixserve.engine.types.errors import RequestError
from radixserve.engine.types.outputs import TokenLogprob
from radixserve.handler.api.core.events import ChoiceUpdate, Reasoning, Text
from radixserve.handler.api.core.jobs import generate
from radixserve.handler.api.core.json_text import JsonObject
from radixserve.handler.api.core.route import Call, Task
from radixserve.handler.api.openai.fields import parse_body
from radixserve.handler.api.openai.messages import conversation, tool_policy
from radixserve.handler.api.openai.sampling import generation_job
from radixserve.handler.api.openai.schema import ChatBody, ReasoningOptions
from radixserve.handler.api.openai.writer import Writer, encoded
from radixserve.handler.api.parsers.tool_calls import CallDelta


def converse(call: Call, fields: JsonObject) -> Task:
    body = parse_body(fields, ChatBody)
    if body.echo:
        raise RequestError("echo", "is supported by /completions only")
    if body.top_logprobs and not body.logprobs:
        raise RequestError("top_logprobs", "needs logprobs to be true")
    names = {"prompt": "messages", "logprobs": "top_logprobs"}
    job = generation_job(
        body, conversation(body), names, logprobs=body.top_logprobs if body.logprobs else None
    )
    splits_reasoning = body.separate_reasoning and body.reasoning_format != "none"
    job = replace(job, tools=tool_policy(body), splits_reasoning=splits_reasoning)
    return generate(call, job, ChatWriter(call.model_name, body))


class ChatWriter(Writer):
    def __init__(self, model_name: str, body: ChatBody) -> None:
        kind = "chat.completion.chunk" if body.stream else "chat.completion"
        super().__init__("chatcmpl", kind, model_name, body)
        self._wants_logprobs = body.logprobs
        is_excluded = isinstance(body.reasoning, ReasoningOptions) and body.reasoning.exclude
        self._wants_reasoning = body.include_reasoning and not is_excluded
        self._started: set[int] = set()

    def choice(self, update: ChoiceUpdate) -> JsonObject | None:
        fields: JsonObject = {}
        for event in update.events:
            match event:
                case Reasoning(text) if self._wants_reasoning:
                    fields["reasoning_content"] = text
                case Text(text):
                    fields["content"] = text
                case CallDelta():
                    fields.setdefault("tool_calls", []).append(self._call_json(event))
        if not self.streams:
            content = None if "tool_calls" in fields else ""
            fields = {"role": "assistant", "content": content, "refusal": None, **fields}
        elif update.index not in self._started:
            fields = {"role": "assistant", "content": "", **fields}
            self._started.add(update.index)
        elif not (fields or update.logprobs or update.finish_reason):
            return None
        logprobs = None
        if self._wants_logprobs:
            logprobs = {
                "content": [encoded(_logprob_json(entry)) for entry in update.logprobs],
                "refusal": None,
            }
        return {
            "index": update.index,
            "delta" if self.streams else "message": fields,
            "logprobs": logprobs,
            "finish_reason": update.finish_reason,
        }

    def _call_json(self, call: CallDelta) -> JsonObject:
        place = {"index": call.index} if self.streams else {}
        if call.name is None:
            return {**place, "function": {"arguments": call.arguments}}
        function = {"name": call.name, "arguments": call.arguments}
        return {**place, "id": f"call_{secrets.token_hex(12)}", "type": "function", "function": function}


def _logprob_json(entry: TokenLogprob) -> JsonObject:
    return {**_token_json(entry), "top_logprobs": [*map(_token_json, entry.top_logprobs)]}


def _token_json(entry: TokenLogprob) -> JsonObject:
    return {"token": entry.token, "logprob": entry.logprob, "bytes": list(entry.bytes)}
