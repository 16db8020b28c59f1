"""For each field of each route, a request that makes it as costly as a given size allows."""

import base64
import io
import json
import random
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from PIL import Image

BODY_BYTES = 32 * 2**20 - 4096
MAX_VALUES = 2**21 - 2048
MAX_KEYS = 2**20 - 2048
MAX_KEYS_IN_AN_OBJECT = 2**15 - 16
MAX_TOOL_KEYS = 2**21 // 12
MAX_REPEATED_TOKENS = 2**22
MAX_CONTAINERS = 2**18 - 2048
GRAMMAR_CHARACTERS = 2**18 - 1024
HELLO = [{"role": "user", "content": "hello"}]
REPLY = {"max_tokens": 32, "ignore_eos": True}
CROWD = {**REPLY, "prompt": ["a"] * 16, "n": 64}  # the most choices, since many costs are for each
EXTREMES = {
    "temperature": 100,
    "top_k": 2**31,
    "top_p": 0.999,
    "min_p": 1e-9,
    "seed": 2**64 - 1,
    "priority": -(2**31),
    "deadline_seconds": 86_400,
    "skip_special_tokens": False,
    "min_tokens": 32,
    "best_of": 64,
}
PENALTIES = {"frequency_penalty": 2, "presence_penalty": 2, "repetition_penalty": 100}


class Case(NamedTuple):
    route: str
    fields: str
    unit: str
    usual_times_ten: int
    limit: int
    body: Callable[[int], dict[str, Any]]


def text(size: int) -> str:
    return ("the quick brown fox " * (size // 20 + 1))[:size]


def ids(count: int) -> list[int]:
    return random.choices(range(10, 99), k=count)


def schema(size: int) -> dict[str, Any]:
    properties = {f"key{index:05}": {"type": "integer"} for index in range(size // 48)}
    return {"type": "object", "properties": properties, "required": [*properties]}


def keys(count: int) -> dict[str, Any]:
    """All different, in objects as large as they may be."""
    starts = range(0, count, MAX_KEYS_IN_AN_OBJECT)
    groups = (range(start, min(start + MAX_KEYS_IN_AN_OBJECT, count)) for start in starts)
    return {f"g{group.start}": {f"k{index}": 0 for index in group} for group in groups}


def tools(count: int, parameters: dict[str, Any]) -> list[dict[str, Any]]:
    return [{"function": {"name": f"f{index}", "parameters": parameters}} for index in range(count)]


def calls(count: int, arguments: Any) -> list[dict[str, Any]]:
    call = {"function": {"name": "f", "arguments": json.dumps(arguments)}}
    return [*HELLO, {"role": "assistant", "tool_calls": [call] * count}]


def image(pixels: int) -> dict[str, Any]:
    file, side = io.BytesIO(), int(pixels**0.5)
    Image.new("RGBA", (side, side), (*ids(3), 200)).save(file, "PNG", compress_level=1)
    return {"type": "image_url", "image_url": f"data:;base64,{base64.b64encode(file.getvalue()).decode()}"}


def draft(count: int, width: int) -> dict[str, Any]:
    distribution = dict.fromkeys(range(10, 10 + width), 1 / width)
    return {"token_ids": [10] * count, "distributions": [distribution] * count, "acceptance_threshold": 1e-9}


def user(content: Any) -> list[dict[str, Any]]:
    return [{"role": "user", "content": content}]


def completion_cases(context: int) -> Iterator[Case]:
    def case(fields: str, unit: str, usual: int, limit: int, body: Callable[[int], dict[str, Any]]) -> Case:
        return Case(
            "completions", fields, unit, usual, limit, lambda size: {"prompt": "a", **REPLY, **body(size)}
        )

    full, repeated = context - 64, MAX_REPEATED_TOKENS // 63
    echo = {"echo": True, "logprobs": 20, "max_tokens": 2}
    yield case("none", "", 1, 1, lambda _: {})
    yield case("prompt", "characters", 40_000, BODY_BYTES, lambda n: {"prompt": text(n)})
    yield case("prompt", "ids", 10_000, full, lambda n: {"prompt": ids(n)})
    yield case("prompt", "ids, refused", 2 * context, MAX_VALUES, lambda n: {"prompt": [*ids(n), 0.5]})
    yield case("prompt", "prompts of 2,000 ids", 80, 1024, lambda n: {"prompt": [ids(2000)] * n})
    yield case("prompt", "prompts of 30 KB", 80, 1024, lambda n: {"prompt": [text(30_000)] * n})
    yield case(
        "prompt",
        "copies of a whole context",
        2,
        BODY_BYTES // (5 * full),
        lambda n: {"prompt": [text(5 * full - 100)] * n},
    )
    yield case(
        "prompt, n: 64",
        "ids in each of 16",
        1000,
        min(full, repeated // 16),
        lambda n: {"prompt": [ids(n)] * 16, "n": 64},
    )
    yield case(
        "n, the numbers at their extremes",
        "prompts",
        1,
        16,
        lambda n: CROWD | EXTREMES | {"prompt": ["a"] * n},
    )
    yield case(
        "penalties, n: 64",
        "prompt ids",
        10_000,
        min(full, repeated),
        lambda n: {"prompt": ids(n), "n": 64, **PENALTIES},
    )
    yield case("max_tokens, n: 64", "tokens", 2000, full, lambda n: {"max_tokens": n, "n": 64})
    for stream in (False, True):
        way = {"stream": stream, "stream_options": {"include_usage": True}}
        name = ", stream" if stream else ""
        yield case(
            f"logprobs: 20{name}",
            "tokens",
            200,
            full,
            lambda n, way=way: CROWD | way | {"logprobs": 20, "max_tokens": n},
        )
        yield case(
            f"echo, logprobs: 20{name}",
            "ids",
            10_000,
            min(full, 90_000),
            lambda n, way=way: echo | way | {"prompt": ids(n)},
        )
        yield case(
            f"echo, logprobs: 20, n: 16{name}",
            "ids",
            4000,
            full,
            lambda n, way=way: echo | way | {"prompt": ids(n), "n": 16},
        )
    yield case(
        "stop",
        "strings of 1,024",
        40,
        256,
        lambda n: CROWD | {"stop": [f"{text(1020)}{i}" for i in range(n)]},
    )
    yield case(
        "bad_words",
        "strings of 1,024",
        40,
        256,
        lambda n: CROWD | {"bad_words": [f"{text(1020)}{i}" for i in range(n)]},
    )
    yield case("logit_bias", "ids", 100, 1024, lambda n: CROWD | {"logit_bias": dict.fromkeys(range(n), 1)})
    yield case(
        "stop_token_ids", "ids", 40, 1024, lambda n: CROWD | {"stop_token_ids": [*range(n)], "min_tokens": 32}
    )
    yield case("cache_salt", "characters", 400, BODY_BYTES, lambda n: CROWD | {"cache_salt": text(n)})
    yield case("model", "characters", 400, BODY_BYTES, lambda n: {"model": text(n)})
    yield case(
        "pin_seconds",
        "prompts of 2,000 ids",
        10,
        1024,
        lambda n: {"prompt": [ids(2000) for _ in range(n)], "pin_seconds": 1},
    )
    yield case(
        "prediction", "characters", 48_000, BODY_BYTES, lambda n: CROWD | {"prediction": {"content": text(n)}}
    )
    yield case("prediction", "parts", 100, MAX_VALUES, lambda n: {"prediction": {"content": ["a"] * n}})
    yield case("draft", "ids", 1000, MAX_VALUES, lambda n: CROWD | {"draft": {"token_ids": ids(n)}})
    yield case("draft", "distributions of 4", 1000, MAX_CONTAINERS, lambda n: CROWD | {"draft": draft(n, 4)})
    yield case("draft", "distributions of 1,000", 10, 1000, lambda n: CROWD | {"draft": draft(n, 1000)})
    for name, shape in {
        "response_format": lambda n: {"type": "json_schema", "json_schema": {"schema": schema(n)}},
        "guided_json": lambda n: json.dumps(schema(n)),
        "guided_regex": lambda n: "[a-z]" * (n // 5),
        "guided_choice": lambda n: [f"option {index:06}" for index in range(n // 17)],
        "guided_grammar": lambda n: "root ::= " + " | ".join(f'"option {i:06}"' for i in range(n // 20)),
    }.items():
        yield case(
            name,
            "characters",
            20_000,
            GRAMMAR_CHARACTERS,
            lambda n, name=name, shape=shape: CROWD | {name: shape(n)},
        )
    yield case("guided_json", "keys, refused", 100_000, MAX_KEYS, lambda n: {"guided_json": keys(n)})
    yield case("an unknown field", "keys", 100, MAX_KEYS, lambda n: {"metadata": keys(n)})
    yield case("an unknown field", "arrays", 100, MAX_CONTAINERS, lambda n: {"metadata": [[0]] * n})
    yield case(
        "an unknown field", "strings", 100, MAX_VALUES, lambda n: {"metadata": ["é and some"] * (n // 2)}
    )
    yield case("unknown fields", "fields", 100, MAX_KEYS_IN_AN_OBJECT, lambda n: keys(n)["g0"])


def chat_cases(context: int) -> Iterator[Case]:
    def case(fields: str, unit: str, usual: int, limit: int, body: Callable[[int], dict[str, Any]]) -> Case:
        return Case(
            "chat/completions",
            fields,
            unit,
            usual,
            limit,
            lambda size: {"messages": HELLO, **REPLY, **body(size)},
        )

    yield case("messages", "messages", 200, 16_384, lambda n: {"messages": HELLO * n})
    yield case("content", "characters", 40_000, BODY_BYTES, lambda n: {"messages": user(text(n))})
    yield case(
        "content",
        "parts",
        40,
        MAX_CONTAINERS,
        lambda n: {"messages": user([{"type": "text", "text": "a"}] * n)},
    )
    yield case("content", "bare strings", 40, MAX_VALUES, lambda n: {"messages": user(["a"] * n)})
    yield case("image_url", "pixels", 10**7, 64 * 10**6, lambda n: {"messages": user([image(n)])})
    yield case("image_url", "images", 10, 32, lambda n: {"messages": user([image(10**6) for _ in range(n)])})
    yield case(
        "image_url",
        "characters, refused",
        10**6,
        27 * 10**6,
        lambda n: {"messages": user([{"type": "image_url", "image_url": "data:;base64," + "A" * n}])},
    )
    yield case(
        "name, reasoning",
        "characters",
        40_000,
        BODY_BYTES // 2,
        lambda n: {"messages": [{**HELLO[0], "name": text(n), "reasoning": text(n)}]},
    )
    yield case("tool_calls", "calls", 200, 16_384, lambda n: {"messages": calls(n, {})})
    yield case("tool_calls", "keys in arguments", 100, MAX_KEYS, lambda n: {"messages": calls(1, keys(n))})
    yield case("tools", "tools of 1 KB", 100, 128, lambda n: {"tools": tools(n, schema(1000))})
    yield case("tools", "keys in a schema", 1000, MAX_TOOL_KEYS, lambda n: {"tools": tools(1, keys(n))})
    yield case(
        "tool_choice",
        "tools",
        100,
        128,
        lambda n: {"tools": tools(n, schema(800)), "tool_choice": "required", "n": 16},
    )
    yield case(
        "tool_choice",
        "keys in a schema",
        1000,
        MAX_TOOL_KEYS,
        lambda n: {"tools": tools(1, keys(n)), "tool_choice": "required"},
    )
    yield case("chat_template_kwargs", "keys", 40, MAX_KEYS, lambda n: {"chat_template_kwargs": keys(n)})
    yield case(
        "continue_final_message",
        "characters",
        4000,
        BODY_BYTES,
        lambda n: {
            "messages": [*HELLO, {"role": "assistant", "content": text(n)}],
            "continue_final_message": True,
        },
    )
    for stream in (False, True):
        scored = {"logprobs": True, "top_logprobs": 20, "n": 64, "stream": stream}
        name = "top_logprobs: 20, n: 64" + (", stream" if stream else "")
        yield case(
            name, "tokens", 200, min(context - 64, 1400), lambda n, scored=scored: scored | {"max_tokens": n}
        )


def other_cases() -> Iterator[Case]:
    yield Case("tokenize", "prompt", "characters", 40_000, 3 * 10**6, lambda n: {"prompt": text(n)})
    yield Case("tokenize", "prompt", "characters, refused", 10**7, BODY_BYTES, lambda n: {"prompt": text(n)})
    yield Case("tokenize", "messages", "messages", 200, 16_384, lambda n: {"messages": HELLO * n})
    yield Case("detokenize", "tokens", "ids", 10_000, MAX_VALUES, lambda n: {"tokens": ids(n)})
    yield Case("cache/events", "cursor", "characters", 400, BODY_BYTES, lambda n: {"cursor": text(n)})
    for route in ("stats", "models", "health"):
        yield Case(route, "none", "", 1, 1, lambda _: {})


def all_cases(context: int) -> list[Case]:
    return [*completion_cases(context), *chat_cases(context), *other_cases()]
