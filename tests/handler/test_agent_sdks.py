"""Responses and Messages through the real TorchServe, with its token auth, and the two real SDKs."""

import json

import anthropic
import openai
import pydantic
import pytest

QUESTION = "What is the weather in Paris?"
FORCED_ENDING = 8  # tokens after the city, which the grammar writes with no forward pass, so they have no KV


class Weather(pydantic.BaseModel):
    city: str = pydantic.Field(max_length=30)


def test_the_openai_sdk_completes_a_loop_on_responses(client):
    tool = {"type": "function", "name": "weather", "parameters": Weather.model_json_schema()}
    fields = {"model": "any", "temperature": 0, "tools": [tool, {"type": "web_search"}]}
    choice = {"type": "function", "name": "weather"}
    with client.responses.stream(input=QUESTION, tool_choice=choice, **fields) as stream:
        first = stream.get_final_response()
    (call,) = first.output
    assert json.loads(call.arguments) == {"city": "Paris"}
    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Sunny."}
    second = client.responses.create(
        input=[result], previous_response_id=first.id, max_output_tokens=8, **fields
    )
    assert second.output
    assert second.usage.input_tokens_details.cached_tokens >= first.usage.total_tokens - FORCED_ENDING
    assert client.responses.retrieve(second.id) == second
    client.responses.delete(second.id)
    with pytest.raises(openai.NotFoundError):
        client.responses.retrieve(second.id)


def test_the_anthropic_sdk_completes_a_loop_with_what_serve_prints(server):
    with server.anthropic_client() as client:
        history = [{"role": "user", "content": QUESTION}]
        fields = {"model": "any", "tools": [{"name": "weather", "input_schema": Weather.model_json_schema()}]}
        greedy = {**fields, "extra_body": {"temperature": 0}}
        choice = {"type": "tool", "name": "weather"}
        with client.messages.stream(messages=history, tool_choice=choice, max_tokens=99, **greedy) as stream:
            first = stream.get_final_message()
        (call,) = first.content
        assert (first.stop_reason, call.input) == ("tool_use", {"city": "Paris"})
        count = client.beta.messages.count_tokens(messages=history, **fields).input_tokens
        assert count == first.usage.input_tokens + first.usage.cache_read_input_tokens
        result = {"type": "tool_result", "tool_use_id": call.id, "content": "Sunny."}
        history += [{"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]
        second = client.messages.create(messages=history, max_tokens=8, **greedy)
        assert second.content
        assert second.usage.cache_read_input_tokens >= count + first.usage.output_tokens - FORCED_ENDING
        with pytest.raises(anthropic.BadRequestError, match="Token"):
            client.with_options(api_key="wrong").messages.count_tokens(messages=history, **fields)
