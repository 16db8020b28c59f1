"""The /tokenize and /detokenize endpoints, as vLLM has them."""

from radixserve.engine.types.data import TextData
from radixserve.engine.types.errors import RequestError
from radixserve.handler.api.core.json_text import JsonObject
from radixserve.handler.api.core.route import Call, Task
from radixserve.handler.api.core.tokens import chat_tokens, list_tokens
from radixserve.handler.api.core.transport import HttpReply
from radixserve.handler.api.openai.fields import parse_body
from radixserve.handler.api.openai.messages import chat_body, conversation
from radixserve.handler.api.openai.schema import DetokenizeBody, TokenizeBody


def tokenize(call: Call, fields: JsonObject) -> Task:
    def listing(tokens: list[int]) -> HttpReply:
        max_model_len = call.engine.abilities.encoder_length or call.engine.max_model_len
        return HttpReply.whole({"count": len(tokens), "max_model_len": max_model_len, "tokens": tokens})

    if "messages" not in fields:
        text = parse_body(fields, TokenizeBody)
        prompt = [TextData(text.prompt, text.add_special_tokens)]
        return Task(lambda: listing(list_tokens(call, prompt)), call.request.is_short)
    if "prompt" in fields:
        raise RequestError("prompt", "can't be combined with messages")
    body = chat_body(fields)
    return chat_tokens(call, conversation(body), body.cache_salt, listing)


def detokenize(call: Call, fields: JsonObject) -> Task:
    body, decode = parse_body(fields, DetokenizeBody), call.engine.tokenizer.decode
    return Task(
        lambda: HttpReply.whole({"prompt": decode(body.tokens, body.skip_special_tokens)}),
        call.request.is_short,
    )
