"""The real model, the real TorchServe and the real `openai` client."""

import asyncio
import json
from typing import Annotated, Literal

import openai
import pydantic
import pytest

FRANCE = [{"role": "user", "content": "What is the capital of France?"}]
GREEDY = {"model": "any", "temperature": 0}


class City(pydantic.BaseModel):
    name: str = pydantic.Field(max_length=30)
    continent: Literal["Africa", "America", "Asia", "Europe"]


class Weather(pydantic.BaseModel):
    """Get the weather in a city."""

    city: str = pydantic.Field(max_length=30)


def test_chat_answers_and_streams_the_same_text(client):
    whole = client.chat.completions.create(messages=FRANCE, max_tokens=24, **GREEDY)
    assert "Paris" in whole.choices[0].message.content
    *chunks, last = client.chat.completions.create(
        messages=FRANCE, max_tokens=24, stream=True, stream_options={"include_usage": True}, **GREEDY
    )
    assert (
        "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == whole.choices[0].message.content
    )
    assert last.usage.prompt_tokens_details.cached_tokens == last.usage.prompt_tokens - 1


def test_the_model_is_listed(client, server):
    assert [model.id for model in client.models.list()] == [server.name] == ["SmolLM2-135M-Instruct"]
    assert client.models.retrieve(server.name).max_model_len == 8192


def test_a_wrong_key_is_refused(client):
    with pytest.raises(openai.BadRequestError, match="Token"):
        client.with_options(api_key="wrong").models.list()


def test_parse_returns_a_valid_object(client):
    reply = client.chat.completions.parse(messages=FRANCE, response_format=City, **GREEDY)
    assert reply.choices[0].message.parsed.name == "Paris"


def test_a_keyword_that_is_not_enforced_is_told_of_or_with_strict_refused(client):
    class Answer(pydantic.BaseModel):
        city: City
        rivers: set[Annotated[str, pydantic.Field(max_length=12)]] = pydantic.Field(max_length=2)

    wanted = {"type": "json_schema", "json_schema": {"name": "answer", "schema": Answer.model_json_schema()}}
    reply = client.chat.completions.create(messages=FRANCE, response_format=wanted, max_tokens=99, **GREEDY)
    assert json.loads(reply.choices[0].message.content).keys() == {"city", "rivers"}
    assert reply.warnings == ["uniqueItems at #/properties/rivers is not enforced"]
    with pytest.raises(openai.BadRequestError, match="uniqueItems at #/properties/rivers"):
        client.chat.completions.parse(messages=FRANCE, response_format=Answer, **GREEDY)


def test_a_streamed_tool_call_and_its_result_make_a_conversation(client):
    tools = [openai.pydantic_function_tool(Weather)]
    messages = [{"role": "user", "content": "What is the weather in Paris?"}]
    with client.chat.completions.stream(
        messages=messages, tools=tools, tool_choice="required", **GREEDY
    ) as stream:
        (choice,) = stream.get_final_completion().choices
    assert choice.finish_reason == "tool_calls"
    assert choice.message.tool_calls[0].function.parsed_arguments == Weather(city="Paris")

    result = {"role": "tool", "tool_call_id": choice.message.tool_calls[0].id, "content": "17 degrees"}
    messages += [choice.message, result]
    answer = client.chat.completions.create(
        messages=messages, tools=tools, tool_choice="none", max_tokens=30, **GREEDY
    )
    assert answer.choices[0].message.content
    assert answer.choices[0].message.tool_calls is None


def test_a_crowd_computes_its_shared_prefix_once_and_answers_as_if_alone(client, server):
    system = {"role": "system", "content": "You are a patient teacher of arithmetic. " * 25}
    conversations = [
        [system, {"role": "user", "content": f"What is {number} plus 2?"}] for number in range(24)
    ]
    options = {"max_tokens": 12, "model": "any", "seed": 7}

    async def stream_one(client, messages):
        stream = await client.chat.completions.create(
            messages=messages, stream=True, stream_options={"include_usage": True}, **options
        )
        *chunks, last = [chunk async for chunk in stream]
        return "".join(chunk.choices[0].delta.content or "" for chunk in chunks), last.usage

    async def stream_all():
        async with server.client(openai.AsyncOpenAI) as client:
            return await asyncio.gather(*(stream_one(client, messages) for messages in conversations))

    texts, usages = zip(*asyncio.run(stream_all()), strict=True)
    assert sum(usage.prompt_tokens_details.cached_tokens < 200 for usage in usages) == 1
    for index in (0, 23):
        alone = client.chat.completions.create(
            messages=conversations[index], extra_body={"cache_salt": "alone"}, **options
        )
        assert alone.choices[0].message.content == texts[index]
    assert server.is_idle()


def test_a_reply_past_torchserves_size_limit_arrives_whole(server):
    fields = {"prompt": "word " * 250, "echo": True, "logprobs": 20, "max_tokens": 0, "n": 64}
    with server.open("completions", fields) as response:
        body = response.read()
    assert len(body) > 6_553_500
    assert len(json.loads(body)["choices"]) == 64
