"""What a request asks to have generated, and its preparation for the engine."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TYPE_CHECKING

from radixserve.engine.text.reasoning import ReasoningParser
from radixserve.engine.types.data import Data, TextData, TokenData
from radixserve.engine.types.errors import RequestError
from radixserve.engine.types.params import SamplingParams
from radixserve.handler.api.core.conversation import Conversation
from radixserve.handler.api.core.errors import renamed_fields
from radixserve.handler.api.core.events import Echo, EventParser
from radixserve.handler.api.core.generation import Generation, ReplyWriter
from radixserve.handler.api.core.route import Call, Task, in_turns
from radixserve.handler.api.core.tools import ToolPolicy
from radixserve.handler.api.parsers.tags import END_THINK, THINK, TOOL_CALL

if TYPE_CHECKING:
    from radixserve.engine.requests.request import Request

# Each further choice copies its prompt and its table of pages, inside a step.
MAX_REPEATED_TOKENS = 2**22
_QUICK_PROMPTS = 16
_PREDICTION_CHARACTERS_PER_TOKEN = 16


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


def generate(call: Call, job: GenerationJob, writer: ReplyWriter) -> Task:
    if prediction := job.params.prediction:  # only a hint, so what can't fit the context needn't be tokenized
        prediction = prediction[: _PREDICTION_CHARACTERS_PER_TOKEN * call.engine.max_model_len]
        job = replace(job, params=replace(job.params, prediction=prediction))
    is_quick = call.request.is_short and not (job.params.grammar or job.params.bad_words)
    generation = Generation(writer, call.engine.settings.max_reply_bytes, call.engine.tokenizer.token_bytes)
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
        request = _prepare(call, job, [prompt], generation)
        echo = None
        if job.echoes_prompt:
            echo = Echo(
                prompt.text
                if isinstance(prompt, TextData)
                else call.engine.tokenizer.decode(prompt.token_ids)
            )
        generation.add_prompt(request, [EventParser(echo) for _ in range(job.params.n)], echo)
        yield None
    yield generation


def _prepare_chat(
    call: Call, job: GenerationJob, chat: Conversation, generation: Generation
) -> Iterator[Generation | None]:
    field, grammar = job.field_names["grammar"], job.params.grammar
    if job.tools:
        field, grammar = job.tools.constrain(field, grammar)
    yield from call.renderer.fetch_images(chat)
    prompt = call.renderer.render(chat)
    is_thinking = isinstance(prompt[-1], TextData) and prompt[-1].text.rstrip().endswith(THINK)
    if grammar and is_thinking:  # the grammar leaves no room to close the block
        prompt.append(TextData(f"\n{END_THINK}\n\n", add_special_tokens=False))
    # The parsers must see their tags, which some tokenizers count as special.
    tags = {END_THINK, TOOL_CALL} if job.tools else {END_THINK}
    skips = job.params.skip_special_tokens and tags.isdisjoint(call.engine.tokenizer.special_ids_by_text)
    reasoning_tags = None if grammar else ("" if is_thinking else THINK, END_THINK)
    params = replace(job.params, grammar=grammar, skip_special_tokens=skips, reasoning_tags=reasoning_tags)
    job = replace(job, params=params, field_names={**job.field_names, "grammar": field})
    parsers = [
        EventParser(
            None,
            ReasoningParser(*reasoning_tags) if reasoning_tags and job.splits_reasoning else None,
            job.tools,
        )
        for _ in range(params.n)
    ]
    generation.add_prompt(_prepare(call, job, prompt, generation), parsers, None)
    yield generation


def _prepare(call: Call, job: GenerationJob, prompt: Sequence[Data], generation: Generation) -> "Request":
    request_id = f"{generation.reply_id}-{len(generation.requests)}"
    sibling = next(iter(generation.requests.values()), None)
    with renamed_fields(job.field_names):
        call.engine.tokenizer.refuse_far_too_long(prompt, call.engine.max_model_len)
        request = call.engine.prepare(request_id, prompt, job.params, job.cache_salt, call.tenant, sibling)
    if (job.params.n - 1) * (generation.num_prompt_tokens + len(request.prompt_ids)) > MAX_REPEATED_TOKENS:
        raise RequestError("n", f"the prompt tokens times n - 1 must be at most {MAX_REPEATED_TOKENS:,}")
    return request
