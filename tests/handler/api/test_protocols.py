"""What holds across Chat Completions, Responses and Messages."""

import base64
import io
import json
from itertools import pairwise

import pytest
from PIL import Image

from radixserve.engine.core.engine import Engine
from radixserve.engine.types.settings import Settings
from tests.handler.api.agents import FULL_REPLY, MESSAGES_TOOL, RESPONSES_TOOL, THOUGHT, WEATHER
from tests.handler.api.host import Host
from tests.tiny_models import save_tiny_vision_model

SYSTEM = "Be brief."


class Chat:
    """An agent's loop, which sends back what it was given. A turn gives its text and three token counts."""

    def __init__(self, host):
        self.host, self.history = host, [{"role": "user", "content": "Will it rain?"}]

    def take_turn(self, **fields):
        messages = [{"role": "system", "content": SYSTEM}, *self.history]
        tools = [{"type": "function", "function": WEATHER}]
        reply = self.host.post("chat/completions", messages=messages, tools=tools, **fields)
        said, usage = reply["choices"][0]["message"], reply["usage"]
        results = [
            {"role": "tool", "tool_call_id": call["id"], "content": "dry"}
            for call in said.get("tool_calls", ())
        ]
        self.history += [said, *(results or [{"role": "user", "content": "Sure?"}])]
        cached = usage["prompt_tokens_details"]["cached_tokens"]
        return said["content"], usage["prompt_tokens"], usage["completion_tokens"], cached


class Responses(Chat):
    def take_turn(self, **fields):
        self.last = reply = self.host.post(
            "responses", instructions=SYSTEM, input=self.history, tools=[RESPONSES_TOOL], **fields
        )
        results = [
            {"type": "function_call_output", "call_id": item["call_id"], "output": "dry"}
            for item in reply["output"]
            if item["type"] == "function_call"
        ]
        self.history = self.keep(reply["output"]) + (results or [{"role": "user", "content": "Sure?"}])
        text = "".join(item["content"][0]["text"] for item in reply["output"] if item["type"] == "message")
        usage = reply["usage"]
        return (
            text,
            usage["input_tokens"],
            usage["output_tokens"],
            usage["input_tokens_details"]["cached_tokens"],
        )

    def keep(self, output):
        return self.history + output


class ByReference(Responses):
    def keep(self, output):
        return self.history + [{"type": "item_reference", "id": item["id"]} for item in output]


class ByPreviousId(Responses):
    last = None

    def take_turn(self, **fields):
        return super().take_turn(previous_response_id=self.last and self.last["id"], **fields)

    def keep(self, output):
        return []


class WithOpaqueReasoning(Responses):
    def take_turn(self, **fields):
        return super().take_turn(store=False, include=["reasoning.encrypted_content"], **fields)

    def keep(self, output):
        return self.history + [item | {"content": None} if "summary" in item else item for item in output]


class Messages(Chat):
    def take_turn(self, **fields):
        reply = self.host.post(
            "messages", system=SYSTEM, messages=self.history, tools=[MESSAGES_TOOL], **fields
        )
        results = [
            {"type": "tool_result", "tool_use_id": block["id"], "content": "dry"}
            for block in reply["content"]
            if block["type"] == "tool_use"
        ]
        self.history += [
            {"role": "assistant", "content": reply["content"]},
            {"role": "user", "content": results or "Sure?"},
        ]
        text, usage = "".join(block.get("text", "") for block in reply["content"]), reply["usage"]
        cached = usage["cache_read_input_tokens"]
        return text, usage["input_tokens"] + cached, usage["output_tokens"], cached


class WithHiddenThinking(Messages):
    def take_turn(self, **fields):
        return super().take_turn(thinking={"type": "adaptive", "display": "omitted"}, **fields)


@pytest.mark.parametrize(
    "api", [Responses, ByReference, ByPreviousId, WithOpaqueReasoning, Messages, WithHiddenThinking]
)
def test_a_conversation_has_chats_tokens_and_each_turn_hits_all_of_the_last(agent_host, script, prompts, api):
    def converse(agent, salt):
        turns = [agent.take_turn(cache_salt=salt, **script(text)) for text in (FULL_REPLY, f"{THOUGHT}No.")]
        return [*turns, agent.take_turn(cache_salt=salt, seed=3, max_tokens=12, min_tokens=12)]

    turns = converse(api(agent_host), api.__name__)
    in_chat = converse(Chat(agent_host), f"beside {api.__name__}")
    assert [each[:3] for each in turns] == [each[:3] for each in in_chat]
    assert prompts[:3] == prompts[3:]
    assert prompts[1].startswith(f"{prompts[0]}{FULL_REPLY}</s>")
    for (_, prompt, reply, _), (*_, cached) in pairwise(turns):
        assert cached >= prompt + reply - 1  # a reply's last token has KV only if it was drafted


def test_an_image_gives_the_same_reply_from_a_user_and_from_a_tool(tmp_path):
    model = str(save_tiny_vision_model(tmp_path, "llava"))
    host = Host(Engine(Settings(model=model, device="cpu", kv_cache_tokens=2048)))

    def replies(color, from_tool):
        Image.new("RGB", (40, 30), color).save(file := io.BytesIO(), "PNG")
        data = base64.b64encode(file.getvalue()).decode()
        url, fields = (
            f"data:image/png;base64,{data}",
            {"temperature": 0, "max_tokens": 12, "ignore_eos": True},
        )
        part = {"type": "input_image", "image_url": url}
        block = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": data}}
        items = [{"role": "user", "content": [part]}]
        messages = [{"role": "user", "content": [block]}]
        if from_tool:
            asked = {"role": "user", "content": "look"}
            items = [
                asked,
                {"type": "function_call", "call_id": "1", "name": "see", "arguments": json.dumps({})},
                {"type": "function_call_output", "call_id": "1", "output": [part]},
            ]
            messages = [
                asked,
                {
                    "role": "assistant",
                    "content": [{"type": "tool_use", "id": "1", "name": "see", "input": {}}],
                },
                {
                    "role": "user",
                    "content": [{"type": "tool_result", "tool_use_id": "1", "content": [block]}],
                },
            ]
        texts = {
            host.post("responses", input=items, **fields)["output"][0]["content"][0]["text"],
            host.post("messages", messages=messages, **fields)["content"][0]["text"],
        }
        if not from_tool:
            chat = [{"role": "user", "content": [{"type": "image_url", "image_url": url}]}]
            texts.add(
                host.post("chat/completions", messages=chat, **fields)["choices"][0]["message"]["content"]
            )
        assert len(texts) == 1
        return texts

    for from_tool in (False, True):
        assert replies("red", from_tool) != replies("blue", from_tool)
