"""The /tokenize and /detokenize endpoints."""

from collections.abc import Sequence

from radixserve.engine.core.interface import AnyEngine
from radixserve.engine.requests.request import salt_of
from radixserve.engine.types.data import Data, TextData
from radixserve.handler.api.core.conversation import ChatRenderer
from radixserve.handler.api.core.errors import renamed_fields
from radixserve.handler.api.core.transport import HttpReply
from radixserve.handler.api.openai.schema import ChatBody, DetokenizeBody, TokenizeBody

MAX_TOKENIZED = 2**20  # or the context, if that is longer


def tokenize_text(engine: AnyEngine, body: TokenizeBody) -> HttpReply:
    return _listing(engine, [TextData(body.prompt, body.add_special_tokens)], salt=0)


def tokenize_chat(engine: AnyEngine, renderer: ChatRenderer, body: ChatBody, tenant: str) -> HttpReply:
    with renamed_fields({"prompt": "messages"}):
        # Images are remembered under a salt, or a quick reply would tell that another tenant has sent one.
        return _listing(engine, renderer.render(body), salt_of(tenant, body.cache_salt))


def detokenize(engine: AnyEngine, body: DetokenizeBody) -> HttpReply:
    text = engine.tokenizer.decode(body.tokens, skip_special_tokens=body.skip_special_tokens)
    return HttpReply.whole({"prompt": text})


def _listing(engine: AnyEngine, prompt: Sequence[Data], salt: int) -> HttpReply:
    engine.tokenizer.refuse_far_too_long(prompt, max(MAX_TOKENIZED, engine.max_model_len))
    tokens = engine.tokenizer.encode_data(prompt, salt)
    return HttpReply.whole({"count": len(tokens), "max_model_len": engine.max_model_len, "tokens": tokens})
