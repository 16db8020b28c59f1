"""Fits messages and tools to what a chat template can show.

A reply that comes back as history should render to the text that was generated, and no message may change
how earlier ones render, so that an agent's next turn finds its prefix in the cache.
"""

import json
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import count, groupby
from typing import Any

from radixserve.handler.api.core.json_text import JsonObject, decode_json
from radixserve.handler.api.core.template import SHORT_ID_LENGTH, ChatTemplate
from radixserve.handler.api.parsers.formats import HERMES, ID, NAME, CallFormat

_TOOL_INSTRUCTIONS = "You can call these functions:\n{functions}\n\nTo call one, reply with:\n{example}"


def fit_messages(messages: list[JsonObject], template: ChatTemplate) -> list[JsonObject]:
    """They are changed in place."""
    for message in messages:
        if "reasoning_content" in message:
            _fit_reasoning(message, template)
        if "tool_calls" in message:
            _fit_calls(message, template)
    messages = _fit_system(messages, template)
    if not any(each["role"] == "tool" or "tool_calls" in each for each in messages):
        return messages
    messages = list(_results_in_order(messages))
    if not template.shows_calls:
        return _calls_as_text(_images_after_results(messages), template)
    _fit_ids(messages, template)
    if any(len(each.get("tool_calls", ())) > 1 for each in messages) and not template.shows_parallel_calls:
        return list(_one_call_at_a_time(messages))
    return messages


def tools_as_text(
    messages: Sequence[JsonObject], tools: Sequence[JsonObject], form: CallFormat
) -> list[JsonObject]:
    """Describe the tools in the first message: not every template takes a system message."""
    functions = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
    head = re.sub(f'"?{re.escape(NAME)}"?', "<function name>", form.heads[0].replace(ID, "0"))
    arguments = "<JSON object>"
    if syntax := form.syntax:
        arguments = f"{syntax.key_opening}<name>{syntax.key_closing}<value>{syntax.value_closing}"
    example = f"{form.opening}{head}{arguments}{form.tail}{form.closing}"
    instructions = _TOOL_INSTRUCTIONS.format(functions=functions, example=example)
    first, *rest = messages
    is_after = first["role"] == "system" and isinstance(first["content"], str)
    content = _joined([first["content"], instructions] if is_after else [instructions, first["content"]])
    return [{**first, "content": content}, *rest]


def alternating(messages: Sequence[JsonObject]) -> list[JsonObject]:
    """For a template that has refused them: user and assistant take turns, and only the user has images."""
    result: list[JsonObject] = []
    for role, group in groupby(_images_after_results(messages), lambda message: message["role"]):
        run = list(group)
        if role == "user" and result and result[-1]["role"] == "tool":
            result.append({"role": "assistant", "content": " "})  # an empty one would be refused
        if role != "tool" and not any("tool_calls" in each for each in run[:-1]):
            run = [run[-1] | {"content": _joined([each["content"] for each in run])}]
        result += run
    return result


def plain_tool(tool: JsonObject) -> JsonObject:
    """For a template that has refused it: no field is left out, and each parameter has a single type."""
    function = {"name": "", "description": "", **tool["function"]}
    parameters = {"type": "object", "properties": {}, "required": [], **function.get("parameters", {})}
    return {**tool, "function": {**function, "parameters": _plain_schema(parameters)}}


def _plain_schema(schema: Any) -> Any:
    if not isinstance(schema, dict):
        return {"type": "object"}
    kinds = schema.get("type") or [
        each.get("type") for each in schema.get("anyOf", ()) if isinstance(each, dict)
    ]
    kinds = kinds if isinstance(kinds, list) else [kinds]
    plain = {**schema, "type": next((each for each in kinds if each and each != "null"), "object")}
    if isinstance(properties := schema.get("properties"), dict):
        plain["properties"] = {
            name: {"description": "", **_plain_schema(each)} for name, each in properties.items()
        }
    if plain["type"] == "array":
        plain["items"] = _plain_schema(schema.get("items"))
    if isinstance(schema.get("additionalProperties"), dict):
        plain["additionalProperties"] = _plain_schema(schema["additionalProperties"])
    elif "additionalProperties" in plain:
        del plain["additionalProperties"]
    return plain


def _fit_reasoning(message: JsonObject, template: ChatTemplate) -> None:
    own, reasoning = template.reasoning_format, message.pop("reasoning_content")
    if own.is_inline and reasoning:
        message["content"] = f"{own.opening}{reasoning}{own.closing}{message['content']}"
    elif message["content"] and "tool_calls" in message and not template.takes_reasoning_beside_text:
        message["content"] = _joined([reasoning, message["content"]])
    else:
        space = template.spaced_reasoning_tags[1].partition(own.closing)[0]
        message[template.reasoning_key] = reasoning.removesuffix(space)


def _fit_calls(message: JsonObject, template: ChatTemplate) -> None:
    if isinstance(message["content"], str):
        message["content"] = message["content"].removesuffix(template.space_before_calls)
    for call in message["tool_calls"]:
        arguments = call["function"]["arguments"] or {}
        if isinstance(arguments, str):
            with suppress(ValueError):  # a call that was cut short is still part of the history
                arguments = decode_json(arguments, JsonObject)
        if isinstance(arguments, str) and not template.takes_text_arguments:
            arguments = {"unparsed": arguments}
        if not isinstance(arguments, str) and template.shows_calls and not template.takes_object_arguments:
            arguments = json.dumps(arguments, ensure_ascii=False)
        call["function"]["arguments"] = arguments


def _fit_system(messages: list[JsonObject], template: ChatTemplate) -> list[JsonObject]:
    """What a template would drop, move or refuse is said by the user instead."""
    places = [index for index, each in enumerate(messages) if each["role"] == "system"]
    num_leading = sum(index == place for index, place in enumerate(places))
    if any(places) and not template.shows_later_system:
        for place in places[num_leading:]:
            messages[place]["role"] = "user"
        if num_leading > 1:
            content = _joined([each["content"] for each in messages[:num_leading]])
            messages = [messages[0] | {"content": content}, *messages[num_leading:]]
    if num_leading and not template.shows_system:
        messages[0]["role"] = "user"
        messages[:2] = alternating(messages[:2])
    return messages


def _fit_ids(messages: Sequence[JsonObject], template: ChatTemplate) -> None:
    pattern, numbers, renamed = template.call_format.history_id, count(), {}
    if not pattern and template.takes_long_ids:
        return

    def short(call_id: str) -> str:
        return re.sub(r"[^a-zA-Z0-9]", "", call_id)[-SHORT_ID_LENGTH:].rjust(SHORT_ID_LENGTH, "0")

    for message in messages:
        for call in message.get("tool_calls", ()):
            numbered = pattern.replace(ID, str(next(numbers))).replace(NAME, call["function"]["name"])
            renamed[call["id"]] = numbered or short(call["id"])
            call["id"] = renamed[call["id"]]
        if message["role"] == "tool":
            answered = message.get("tool_call_id", "")
            message["tool_call_id"] = renamed.get(answered, short(answered))


def _results_in_order(messages: Sequence[JsonObject]) -> Iterator[JsonObject]:
    """Clients match results to calls by id, but most templates show only their order."""
    places: dict[str, int] = {}
    for is_result, group in groupby(messages, lambda message: message["role"] == "tool"):
        run = list(group)
        if is_result:
            run.sort(key=lambda result: places.get(result.get("tool_call_id", ""), len(places)))
        else:
            places = {call["id"]: place for place, call in enumerate(run[-1].get("tool_calls", ()))}
        yield from run


def _one_call_at_a_time(messages: Sequence[JsonObject]) -> Iterator[JsonObject]:
    """Each call becomes a message of its own, followed by its result."""
    turns: list[tuple[JsonObject, list[JsonObject]]] = []
    for message in messages:
        if message["role"] == "tool" and turns:
            turns[-1][1].append(message)
        else:
            turns.append((message, []))
    for message, results in turns:
        calls = message.get("tool_calls", ())
        yield message | {"tool_calls": calls[:1]} if calls else message
        for place, call in enumerate(calls[1:]):
            yield from results[place : place + 1]
            yield {"role": "assistant", "content": "", "tool_calls": [call]}
        yield from results[max(0, len(calls) - 1) :]


def _images_after_results(messages: Sequence[JsonObject]) -> list[JsonObject]:
    """Most templates show only a user's images."""
    result: list[JsonObject] = []
    for is_result, group in groupby(messages, lambda message: message["role"] == "tool"):
        images: list[JsonObject] = []
        for message in group:
            if is_result and isinstance(parts := message["content"], list):
                images += (part for part in parts if part["type"] == "image")
                message = message | {"content": "\n".join(part["text"] for part in parts if "text" in part)}
            result.append(message)
        if images:
            result.append({"role": "user", "content": images})
    return result


def _calls_as_text(messages: Sequence[JsonObject], template: ChatTemplate) -> list[JsonObject]:
    """Write calls into the assistant's text, and each run of results into one message from the user.

    A model with a format of its own has a role for results too.
    """
    form, result = template.call_format, []
    for is_result, group in groupby(messages, lambda message: message["role"] == "tool"):
        if is_result and (form is HERMES or not template.shows_results):
            results = (f"<tool_response>\n{each['content']}\n</tool_response>" for each in group)
            result.append({"role": "user", "content": "\n".join(results)})
            continue
        for message in group:
            if "tool_calls" in message and isinstance(message["content"], str):
                calls = (form.separator or "").join(
                    _written(each, form) for each in message.pop("tool_calls")
                )
                text = message["content"] and message["content"] + template.space_before_calls
                message["content"] = f"{text}{form.opening}{calls}{form.closing}"
            result.append(message)
    return result


def _written(call: JsonObject, form: CallFormat) -> str:
    """A call in JSON or in Python's syntax, which are all that templates leave to the caller."""
    name, arguments = call["function"]["name"], call["function"]["arguments"]
    if form.syntax and isinstance(arguments, dict):
        text = ", ".join(f"{key}={_python_literal(value)}" for key, value in arguments.items())
    else:
        text = arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False)
    return form.heads[0].replace(NAME, form.spell_name(name)) + text + form.tail


def _python_literal(value: object) -> str:
    return str(value) if value is None or isinstance(value, bool) else json.dumps(value, ensure_ascii=False)


def _joined(contents: Sequence[str | list[JsonObject]]) -> str | list[JsonObject]:
    if all(isinstance(each, str) for each in contents):
        return "\n\n".join(map(str, contents))
    return [
        part
        for each in contents
        for part in ([{"type": "text", "text": each}] if isinstance(each, str) else each)
    ]
