"""The /tokenize and /detokenize endpoints, as vLLM has them."""

from collections.abc import Iterator, Sequence
from functools import partial

from radixserve.engine.requests.request import salt_of
from radixserve.engine.types.data import Data, TextData
from radixserve.engine.types.errors import ContextLengthError, RequestError
from radixserve.handler.api.core.errors import renamed_fields
from radixserve.handler.api.core.json_text import JsonObject
from radixserve.handler.api.core.route import Call, Task, in_turns
from radixserve.handler.api.core.transport import HttpReply
from radixserve.handler.api.openai.fields import parse_body
from radixserve.handler.api.openai.messages import conversation
from radixserve.handler.api.openai.schema import ChatBody, DetokenizeBody, TokenizeBody

MAX_TOKENIZED = 2**20  # or the context, if that is longer


def tokenize(call: Call, fields: JsonObject) -> Task:
    if "messages" not in fields:
        text = parse_body(fields, TokenizeBody)
        prompt = [TextData(text.prompt, text.add_special_tokens)]
        return Task(lambda: _listing(call, prompt, salt=0), call.request.is_short)
    if "prompt" in fields:
        raise RequestError("prompt", "can't be combined with messages")
    body = parse_body(fields, ChatBody)
    chat = conversation(body)

    def list_chat() -> Iterator[HttpReply | None]:
        yield from call.renderer.fetch_images(chat)
        with renamed_fields({"prompt": "messages"}):
            # Images are remembered under a salt, or a quick reply would tell that another tenant sent one.
            listing = _listing(call, call.renderer.render(chat), salt_of(call.tenant, body.cache_salt))
        yield listing

    return Task(partial(in_turns, list_chat()), call.request.is_short and not chat.images)


def detokenize(call: Call, fields: JsonObject) -> Task:
    body, decode = parse_body(fields, DetokenizeBody), call.engine.tokenizer.decode
    return Task(
        lambda: HttpReply.whole({"prompt": decode(body.tokens, body.skip_special_tokens)}),
        call.request.is_short,
    )


def _listing(call: Call, prompt: Sequence[Data], salt: int) -> HttpReply:
    tokenizer, max_model_len = call.engine.tokenizer, call.engine.max_model_len
    try:
        tokenizer.refuse_far_too_long(prompt, limit := max(MAX_TOKENIZED, max_model_len))
    except ContextLengthError:
        raise RequestError("prompt", f"has more than {limit} tokens, the most that are listed") from None
    tokens = tokenizer.encode_data(prompt, salt)
    return HttpReply.whole({"count": len(tokens), "max_model_len": max_model_len, "tokens": tokens})
