"""The /chat/completions endpoint."""

from dataclasses import replace

from radixserve.engine.types.errors import RequestError
from radixserve.engine.types.outputs import TokenLogprob
from radixserve.handler.api.core.errors import renamed_fields
from radixserve.handler.api.core.events import ChoiceUpdate, Reasoning, Text
from radixserve.handler.api.core.jobs import generate
from radixserve.handler.api.core.json_text import JsonObject
from radixserve.handler.api.core.route import Call, Task
from radixserve.handler.api.openai.messages import chat_body, conversation, thinking_budget, tool_policy
from radixserve.handler.api.openai.sampling import generation_job
from radixserve.handler.api.openai.schema import ChatBody, ReasoningOptions
from radixserve.handler.api.openai.writer import Writer, encoded
from radixserve.handler.api.parsers.tool_calls import CallDelta


def converse(call: Call, fields: JsonObject) -> Task:
    body = chat_body(fields)
    if body.echo:
        raise RequestError("echo", "is supported by /completions only")
    if body.top_logprobs and not body.logprobs:
        raise RequestError("top_logprobs", "needs logprobs to be true")
    budget_field, budget = thinking_budget(body)
    names = {"prompt": "messages", "logprobs": "top_logprobs", "thinking_token_budget": budget_field}
    logprobs = body.top_logprobs if body.logprobs else None
    job = generation_job(body, conversation(body), names, logprobs=logprobs, thinking_token_budget=budget)
    with renamed_fields({"tools": "functions", "tool_choice": "function_call"} if body.functions else {}):
        tools = tool_policy(body)
    splits_reasoning = body.separate_reasoning and body.reasoning_format != "none"
    job = replace(job, tools=tools, splits_reasoning=splits_reasoning)
    call = call.for_model(body.model)
    return generate(call, job, ChatWriter(call.model_name, body))


class ChatWriter(Writer):
    def __init__(self, model_name: str, body: ChatBody) -> None:
        kind = "chat.completion.chunk" if body.stream else "chat.completion"
        super().__init__("chatcmpl", kind, model_name, body)
        self._wants_logprobs = body.logprobs
        is_excluded = isinstance(body.reasoning, ReasoningOptions) and body.reasoning.exclude
        self._wants_reasoning = body.include_reasoning and not is_excluded
        self._has_functions = bool(body.functions)
        self._started: set[int] = set()

    def choice(self, update: ChoiceUpdate) -> JsonObject | None:
        fields: JsonObject = {}
        texts = []
        for event in update.events:
            match event:
                case Reasoning(text) if self._wants_reasoning:
                    fields["reasoning_content"] = text
                case Text(text):
                    texts.append(text)
                case CallDelta(name=name, arguments=arguments) if self._has_functions:
                    fields["function_call"] = (
                        {"name": name, "arguments": arguments} if name else {"arguments": arguments}
                    )
                case CallDelta():
                    fields.setdefault("tool_calls", []).append(self._call_json(event))
        if texts:
            fields["content"] = "".join(texts)
        if not self.streams:
            content = None if "tool_calls" in fields or "function_call" in fields else ""
            fields = {"role": "assistant", "content": content, "refusal": None, **fields}
        elif update.index not in self._started:
            fields = {"role": "assistant", "content": "", **fields}
            self._started.add(update.index)
        elif not (fields or update.logprobs or update.finish_reason or update.token_ids):
            return None
        logprobs, is_function_call = None, self._has_functions and update.finish_reason == "tool_calls"
        if self._wants_logprobs:
            logprobs = {
                "content": [encoded(logprob_json(entry)) for entry in update.logprobs],
                "refusal": None,
            }
        return {
            "index": update.index,
            "delta" if self.streams else "message": fields,
            "logprobs": logprobs,
            "finish_reason": "function_call" if is_function_call else update.finish_reason,
        }

    def beside_choices(self, update: ChoiceUpdate) -> JsonObject:
        return self.prompt_fields(update) if update.index == 0 else {}

    def _call_json(self, call: CallDelta) -> JsonObject:
        place = {"index": call.index} if self.streams else {}
        if call.name is None:
            return {**place, "function": {"arguments": call.arguments}}
        function = {"name": call.name, "arguments": call.arguments}
        return {**place, "id": f"call_{call.id}", "type": "function", "function": function}


def logprob_json(entry: TokenLogprob) -> JsonObject:
    return {**_token_json(entry), "top_logprobs": [*map(_token_json, entry.top_logprobs)]}


def _token_json(entry: TokenLogprob) -> JsonObject:
    return {"token": entry.token, "logprob": entry.logprob, "bytes": list(entry.bytes)}
