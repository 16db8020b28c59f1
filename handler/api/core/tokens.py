"""A prompt's tokens, for requests that list, count or truncate them."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial

from radixserve.engine.requests.request import salt_of
from radixserve.engine.types.data import Data
from radixserve.engine.types.errors import ContextLengthError, RequestError
from radixserve.handler.api.core.conversation import Conversation
from radixserve.handler.api.core.errors import renamed_fields
from radixserve.handler.api.core.route import Call, Task, in_turns
from radixserve.handler.api.core.transport import HttpReply

MAX_TOKENIZED = 2**20  # or the context, if that is longer


def list_tokens(call: Call, prompt: Sequence[Data], salt: int = 0) -> list[int]:
    tokenizer = call.engine.tokenizer
    try:
        tokenizer.refuse_far_too_long(prompt, limit := max(MAX_TOKENIZED, call.engine.max_model_len))
    except ContextLengthError:
        raise RequestError("prompt", f"has more than {limit} tokens, the most that are listed") from None
    return tokenizer.encode_data(prompt, salt)


def chat_tokens(
    call: Call, chat: Conversation, cache_salt: str | None, answer: Callable[[list[int]], HttpReply]
) -> Task:
    def work() -> Iterator[HttpReply | None]:
        yield from call.renderer.fetch_images(chat)
        with renamed_fields({"prompt": "messages"}):
            # Images are remembered under a salt, or a quick reply would tell that another tenant sent one.
            token_ids = list_tokens(call, call.renderer.render(chat), salt_of(call.tenant, cache_salt))
        yield answer(token_ids)

    return Task(partial(in_turns, work()), call.request.is_short and not chat.images)
