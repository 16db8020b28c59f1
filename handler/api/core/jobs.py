"""What a request asks to have generated, and its preparation for the engine."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING, NamedTuple

from radixserve.engine.types.data import Data, ImageFile, TextData, TokenData
from radixserve.engine.types.errors import RequestError
from radixserve.engine.types.params import SamplingParams
from radixserve.handler.api.core.conversation import Conversation
from radixserve.handler.api.core.errors import renamed_fields
from radixserve.handler.api.core.events import Echo, EventParser
from radixserve.handler.api.core.generation import Generation, ReplyWriter
from radixserve.handler.api.core.reply_plan import plan_reply
from radixserve.handler.api.core.route import Call, Task, in_turns
from radixserve.handler.api.core.tokens import list_tokens
from radixserve.handler.api.core.tools import ToolPolicy

if TYPE_CHECKING:
    from radixserve.engine.requests.request import Request

# Each further choice copies its prompt and its table of pages, inside a step.
MAX_REPEATED_TOKENS = 2**22
_QUICK_PROMPTS = 16
_PREDICTION_CHARACTERS_PER_TOKEN = 16


class Truncation(NamedTuple):
    length: int | None  # None for what leaves room for the reply
    keeps_end: bool


@dataclass(frozen=True)
class GenerationJob:
    prompts: Conversation | Sequence[TextData | TokenData]
    params: SamplingParams
    field_names: Mapping[str, str]  # the protocol's for the engine's, `grammar` among them
    cache_salt: str | None = None
    deadline_seconds: float | None = None
    tools: ToolPolicy | None = None
    echoes_prompt: bool = False
    splits_reasoning: bool = True
    lists_tokens: bool = False
    truncation: Truncation | None = None


def generate(call: Call, job: GenerationJob, writer: ReplyWriter) -> Task:
    if prediction := job.params.prediction:  # only a hint, so what can't fit the context needn't be tokenized
        prediction = prediction[: _PREDICTION_CHARACTERS_PER_TOKEN * call.engine.max_model_len]
        job = replace(job, params=replace(job.params, prediction=prediction))
    if call.adapter:
        job = replace(job, params=replace(job.params, adapter=call.adapter))
    job = replace(job, field_names={**job.field_names, "adapter": "model"})
    is_quick = call.is_quick and not (job.params.grammar or job.params.bad_words)
    max_reply_bytes = call.engine.settings.max_reply_bytes
    generation = Generation(writer, max_reply_bytes, call.engine.tokenizer.token_bytes, job.lists_tokens)
    if isinstance(job.prompts, Conversation):
        work, num_prompts = _prepare_chat(call, job, job.prompts, generation), 1
        is_quick = is_quick and not (job.prompts.functions or job.prompts.images)
    else:
        work, num_prompts = _prepare_texts(call, job, job.prompts, generation), len(job.prompts)
        is_quick = is_quick and num_prompts <= _QUICK_PROMPTS
    return Task(
        partial(in_turns, work), is_quick, "working", num_prompts * job.params.n, job.deadline_seconds
    )


def _prepare_texts(
    call: Call, job: GenerationJob, prompts: Sequence[TextData | TokenData], generation: Generation
) -> Iterator[Generation | None]:
    for prompt in prompts:
        request = _prepare(call, job, _truncated(call, job, [prompt]), generation)
        echo = None
        if job.echoes_prompt:
            text = prompt.text if isinstance(prompt, TextData) and not job.truncation else None
            echo = Echo(call.engine.tokenizer.decode(request.given_ids) if text is None else text)
        generation.add_prompt(request, [EventParser(echo) for _ in range(job.params.n)], echo)
        yield None
    yield generation


def _prepare_chat(
    call: Call, job: GenerationJob, chat: Conversation, generation: Generation
) -> Iterator[Generation | None]:
    yield from call.renderer.fetch_images(chat)
    with renamed_fields(job.field_names):
        prompt = call.renderer.render(chat)
    plans = plan_reply(
        call.renderer.template(chat), chat, prompt, job.params, job.tools, job.field_names["grammar"]
    )
    refusal = ""
    for plan in plans:
        planned = replace(job, params=plan.params, field_names={**job.field_names, "grammar": plan.field})
        try:
            request = _prepare(call, planned, _truncated(call, job, plan.prompt), generation)
            break
        except RequestError as error:
            if error.field != plan.field or not plan.has_fallback:
                raise
            refusal = refusal or f"the parameters of tools are not enforced: {error.message}"
        yield None
    parsers = [plan.parser(job.splits_reasoning) for _ in range(job.params.n)]
    generation.add_prompt(request, parsers, None, [*filter(None, [refusal, plan.warning])])
    yield generation


def _truncated(call: Call, job: GenerationJob, prompt: Sequence[Data]) -> Sequence[Data]:
    if job.truncation is None:
        return prompt
    if any(isinstance(piece, ImageFile) for piece in prompt):
        raise RequestError("truncate_prompt_tokens", "can't be combined with images")
    with renamed_fields(job.field_names):
        token_ids = list_tokens(call, prompt)
    length, keeps_end = job.truncation
    if length is None:
        room = call.engine.max_model_len - (job.params.max_tokens or 1)
        length = call.engine.abilities.encoder_length or room
        if length < 1:
            context = f"the context of {call.engine.max_model_len:,} tokens"
            raise RequestError("truncate_prompt_tokens", f"keeps nothing, since max_tokens fills {context}")
    return [TokenData(token_ids[-length:] if keeps_end else token_ids[:length])]


def _prepare(call: Call, job: GenerationJob, prompt: Sequence[Data], generation: Generation) -> "Request":
    request_id = f"{generation.reply_id}-{len(generation.requests)}"
    sibling = next(iter(generation.requests.values()), None)
    with renamed_fields(job.field_names):
        call.engine.tokenizer.refuse_far_too_long(prompt, call.engine.max_model_len)
        request = call.engine.prepare(request_id, prompt, job.params, job.cache_salt, call.tenant, sibling)
    if (job.params.n - 1) * (generation.num_prompt_tokens + len(request.prompt_ids)) > MAX_REPEATED_TOKENS:
        raise RequestError("n", f"the prompt tokens times n - 1 must be at most {MAX_REPEATED_TOKENS:,}")
    return request
