"""The /chat/completions endpoint."""

import secrets
from collections.abc import Sequence

from radixserve.engine.core.interface import AnyEngine
from radixserve.engine.types.data import Data, TextData
from radixserve.engine.types.errors import RequestError
from radixserve.engine.types.outputs import ChoiceDelta, TokenLogprob
from radixserve.engine.types.params import Grammar
from radixserve.handler.api.core.conversation import ChatRenderer
from radixserve.handler.api.core.errors import renamed_fields
from radixserve.handler.api.core.generation import Generation, ReplyKind
from radixserve.handler.api.core.tools import ToolPolicy, tool_policy
from radixserve.handler.api.openai.sampling import max_tokens_field, requested_grammar, sampling_params
from radixserve.handler.api.openai.schema import ChatBody, JsonObject
from radixserve.handler.api.parsers.reasoning import ReasoningParser
from radixserve.handler.api.parsers.tags import END_THINK, THINK, TOOL_CALL
from radixserve.handler.api.parsers.tool_calls import CallDelta, ToolCallParser

_KIND = ReplyKind("chatcmpl", whole_object="chat.completion", chunk_object="chat.completion.chunk")


class ChatEndpoint:
    def __init__(self, engine: AnyEngine, model_name: str) -> None:
        self.renderer = ChatRenderer(engine.tokenizer, engine.settings.image_hosts)
        self._engine = engine
        self._model_name = model_name
        self._think_is_special = self._is_special(END_THINK)
        self._tool_call_is_special = self._is_special(TOOL_CALL)

    def start(self, body: ChatBody, tenant: str) -> Generation:
        if body.echo:
            raise RequestError("echo", "is supported by /completions only")
        if body.top_logprobs and not body.logprobs:
            raise RequestError("top_logprobs", "needs logprobs to be true")
        tools = tool_policy(body)
        grammar_field, grammar = _grammar(body, tools)
        prompt = self.renderer.render(body)
        is_thinking = _ends_in_think_tag(prompt)
        if grammar and is_thinking:  # the grammar leaves no room to close the block
            prompt.append(TextData(f"\n{END_THINK}\n\n", add_special_tokens=False))
        needs_special_tags = self._think_is_special or (tools is not None and self._tool_call_is_special)
        generation = Generation(_KIND, self._model_name, body, self._engine.settings.max_reply_bytes)
        names = {"prompt": "messages", "logprobs": "top_logprobs", "max_tokens": max_tokens_field(body)}
        with renamed_fields({**names, "grammar": grammar_field}):
            params = sampling_params(
                body,
                self._engine.max_model_len,
                grammar=grammar,
                logprobs=body.top_logprobs if body.logprobs else None,
                skip_special_tokens=body.skip_special_tokens and not needs_special_tags,
            )
            self._engine.tokenizer.refuse_far_too_long(prompt, self._engine.max_model_len)
            request = self._engine.prepare(
                generation.next_request_id(), prompt, params, body.cache_salt, tenant
            )
        formats = [
            ChatChoice(
                None if grammar else ReasoningParser(opened_by_prompt=is_thinking), tools, body.logprobs
            )
            for _ in range(params.n)
        ]
        generation.add_prompt(request, formats)
        return generation

    def _is_special(self, tag: str) -> bool:
        """Whether skipping special tokens would hide `tag` from the parsers."""
        tokenizer = self._engine.tokenizer
        token_ids = tokenizer.encode(tag, add_special_tokens=False)
        return tag in tokenizer.decode(token_ids) and tag not in tokenizer.decode(
            token_ids, skip_special_tokens=True
        )


def _grammar(body: ChatBody, tools: ToolPolicy | None) -> tuple[str, Grammar | None]:
    field, grammar = requested_grammar(body)
    if tools is None or (grammar is None and not tools.is_forced):
        return field, grammar
    if grammar is not None and grammar.kind != "json_schema":
        raise RequestError(field, "can't be combined with tools, unless tool_choice is none")
    if grammar is None or tools.is_forced:  # a format is for content, and forced calls come with none
        return "tools", tools.grammar()
    return f"{field} or tools", tools.grammar(answer_schema=grammar.source)


def _ends_in_think_tag(prompt: Sequence[Data]) -> bool:
    return isinstance(prompt[-1], TextData) and prompt[-1].text.rstrip().endswith(THINK)


class ChatChoice:
    def __init__(
        self, reasoning: ReasoningParser | None, tools: ToolPolicy | None, wants_logprobs: bool
    ) -> None:
        self._reasoning = reasoning
        self._calls = tools and ToolCallParser({function.name for function in tools.functions})
        self._allows_several_calls = tools is None or tools.allows_several
        self._wants_logprobs = wants_logprobs
        self._has_started = False

    def chunk(self, delta: ChoiceDelta, prompt_logprobs: Sequence[TokenLogprob]) -> JsonObject | None:
        fields = self._parse(delta)
        if not self._has_started:
            fields = {"role": "assistant", "content": "", **fields}
            self._has_started = True
        if not (fields or delta.logprobs or delta.finish_reason):
            return None
        return {"delta": fields, **self._ending(delta)}

    def whole(self, total: ChoiceDelta, prompt_logprobs: Sequence[TokenLogprob]) -> JsonObject:
        fields = self._parse(total)
        for call in fields.get("tool_calls", ()):
            del call["index"]
        content = None if "tool_calls" in fields else ""
        message = {"role": "assistant", "content": content, "refusal": None, **fields}
        return {"message": message, **self._ending(total)}

    def _parse(self, delta: ChoiceDelta) -> JsonObject:
        is_last = delta.finish_reason is not None
        content = delta.text
        fields: JsonObject = {}
        if self._reasoning:
            fields["reasoning_content"], content = self._reasoning.feed(content, is_last=is_last)
        if self._calls:
            content, calls = self._calls.feed(content, is_last=is_last)
            wanted = (call for call in calls if self._allows_several_calls or call.index == 0)
            fields["tool_calls"] = [_call_json(call) for call in wanted]
        fields["content"] = content
        return {name: value for name, value in fields.items() if value}

    def _ending(self, delta: ChoiceDelta) -> JsonObject:
        logprobs = None
        if self._wants_logprobs:
            content = [
                {**_token_json(entry), "top_logprobs": [_token_json(other) for other in entry.top_logprobs]}
                for entry in delta.logprobs or ()
            ]
            logprobs = {"content": content, "refusal": None}
        has_called = delta.finish_reason == "stop" and self._calls and self._calls.num_calls
        return {"logprobs": logprobs, "finish_reason": "tool_calls" if has_called else delta.finish_reason}


def _call_json(call: CallDelta) -> JsonObject:
    if call.name is None:
        return {"index": call.index, "function": {"arguments": call.arguments}}
    function = {"name": call.name, "arguments": call.arguments}
    return {
        "index": call.index,
        "id": f"call_{secrets.token_hex(12)}",
        "type": "function",
        "function": function,
    }


def _token_json(entry: TokenLogprob) -> JsonObject:
    return {"token": entry.token, "logprob": entry.logprob, "bytes": list(entry.bytes)}
