"""The soak's requests, each with the answer that it gets alone on a plain engine."""

import json
import random
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from radixserve.engine import LLM, Grammar, SamplingParams

# The settings that a reply may depend on. The reference has none of the others.
_NUMERIC_SETTINGS = ("device", "dtype", "kv_dtype", "quantization", "deterministic", "max_model_len")
_SUBJECTS = ("the fox", "a baker", "the old ship", "my neighbour", "the river", "a tired robot", "Zoë")
_ACTIONS = ("crossed the bridge", "counted to ten", "lost a key", "sang all night", "waited for rain")
_REGEX = r"(Yes|No), because (it|they) [a-z]{2,8} [a-z]{2,8}\."
_SCHEMA = {
    "type": "object",
    "properties": {"animal": {"enum": ["fox", "frog", "ferret"]}, "is_wild": {"type": "boolean"}},
    "required": ["animal", "is_wild"],
    "additionalProperties": False,
}
_FEATURES: list[dict[str, Any]] = [
    *[{"temperature": 0}] * 4,
    *[{"temperature": 0.8, "top_p": 0.9}] * 2,
    {"temperature": 1, "n": 2},
    {"temperature": 1, "top_k": 20, "n": 4},
    {"temperature": 0, "stop": [".", " the"]},
    {"temperature": 0.7, "frequency_penalty": 0.5},
    {"temperature": 0, "max_tokens": 64, "ignore_eos": True},
    {"temperature": 1, "guided_regex": _REGEX},
    {"temperature": 1, "guided_json": _SCHEMA},
]

BAD_REQUESTS: list[tuple[str, bytes, int]] = [  # a path, a body and the right status
    ("/completions", b'{"prompt": "cut off', 400),
    ("/completions", b"\xff\xfe\x00", 400),
    ("/completions", b"[" * 5000, 400),
    ("/completions", b'{"prompt": [-1]}', 400),
    ("/completions", b'{"prompt": "a", "n": 0}', 400),
    ("/completions", b'{"prompt": "a", "guided_regex": "(("}', 400),
    ("/completions", json.dumps({"prompt": [5] * 200_000}).encode(), 400),
    ("/chat/completions", b'{"messages": [{"role": "nobody", "content": 1}]}', 400),
    ("/nowhere", b"{}", 404),
]


@dataclass(frozen=True)
class Job:
    path: str
    body: Mapping[str, Any]
    texts: list[str]  # of each choice
    finish_reasons: list[str | None]
    completion_tokens: int


def solve_jobs(model: str, settings: Mapping[str, str], count: int, seed: int) -> list[Job]:
    """Draw `count` requests and answer them one at a time, with no cache, speculation or HTTP."""
    numeric = {name: value for name, value in settings.items() if name in _NUMERIC_SETTINGS}
    reference = LLM(model, prefix_cache=False, kv_cache_tokens=settings["kv_cache_tokens"], **numeric)
    generator = random.Random(seed)
    stems = ["", *(_story(generator, num_sentences) for num_sentences in (2, 4, 8))]
    return [
        _solve(reference, generator, generator.choice(stems), _FEATURES[number % len(_FEATURES)])
        for number in range(count)
    ]


def _story(generator: random.Random, num_sentences: int) -> str:
    """It repeats itself, which gives drafts something to find."""
    sentences = (
        f"Then {generator.choice(_SUBJECTS)} {generator.choice(_ACTIONS)}." for _ in range(num_sentences)
    )
    return " ".join(sentences)


def _solve(reference: LLM, generator: random.Random, stem: str, feature: Mapping[str, Any]) -> Job:
    fields = {"max_tokens": generator.choice([1, 6, 12, 20]), "seed": generator.getrandbits(32), **feature}
    grammars = {"guided_regex": Grammar("regex", _REGEX), "guided_json": Grammar("json_schema", _SCHEMA)}
    params = SamplingParams(
        **{name: value for name, value in fields.items() if name not in grammars},
        grammar=next((grammar for name, grammar in grammars.items() if name in fields), None),
    )
    text = _story(generator, generator.randint(1, 3))
    if generator.random() < 0.3:
        messages = [{"role": "system", "content": stem or "Be brief."}, {"role": "user", "content": text}]
        path, body = "/chat/completions", {"messages": messages, **fields}
        (solved,) = reference.chat(messages, params, progress=False)
    else:
        path, body = "/completions", {"prompt": f"{stem} {text}", **fields}
        (solved,) = reference.generate([body["prompt"]], params, progress=False)
    if solved.error or not solved.usage:
        raise RuntimeError(f"the reference engine failed: {solved.error}")
    texts, reasons = [each.text for each in solved.choices], [each.finish_reason for each in solved.choices]
    return Job(path, body, texts, list(reasons), solved.usage.completion_tokens)
