"""Describes the public surface as its users see it, alike for the release and for today's code."""

import inspect
import json
import re

from tests.compatibility.released import PROMPT, greedy

# Fields whose values programs compare, and that no processor or earlier request changes.
_CONSTANTS = ("object", "role", "type", "owned_by", "finish_reason", "param", "code", "page_size")


def arguments(function):
    """As in "max_tokens: keyword-only = None", in order."""
    return [
        f"{each.name}: {each.kind.description}"
        + ("" if each.default is each.empty else f" = {each.default!r}")
        for each in inspect.signature(function).parameters.values()
    ]


def results(llm):
    """One of each object that `generate` returns."""
    completion = greedy(llm, PROMPT, max_tokens=1, logprobs=1)
    (choice,) = completion.choices
    return {
        "completion": completion,
        "choice": choice,
        "logprob": choice.logprobs[0],
        "usage": completion.usage,
    }


def public_names(value):
    return [name for name in dir(value) if not name.startswith("_")]


def documented_defaults(manual):
    return dict(re.findall(r"^\| `([a-z_.]+)` \| *([^|]*?) *\|", manual.read_text("utf-8"), re.MULTILINE))


def reply_shape(server, request):
    """The status, the content type, and the path and type of each field, over all events of a stream."""
    body = request.get("body")
    content_type = "text/plain" if isinstance(body, str) else "application/json"
    with server.open(request["route"], body, content_type) as response:
        text = response.read().decode()
    content_type = response.headers.get_content_type()
    messages = [text]
    if content_type == "text/event-stream":
        *messages, last = re.findall(r"^data: ([^\n]*)", text, re.MULTILINE)
        assert last == "[DONE]"
    fields = {field for message in messages for field in _fields(json.loads(message))}
    if isinstance(body, str):  # plain text is sampled with no seed, so it may end for either reason
        fields = {field for field in fields if "finish_reason" not in field}
    return {f"status {response.status}", f"content type {content_type}", *fields}


def _fields(value, path=""):
    if isinstance(value, dict) and not path.endswith("logprobs.top_logprobs[]"):  # those are keyed by token
        for key, item in value.items():
            yield from _fields(item, f"{path}.{key}")
    elif isinstance(value, list) and value:
        for item in value:
            yield from _fields(item, f"{path}[]")
    elif path.rpartition(".")[2] in _CONSTANTS:
        yield f"{path} = {json.dumps(value)}"
    else:
        yield f"{path}: {type(value).__name__}"


def metrics(server):
    """Each metric with its type, and with each of its labels."""
    text = server.metrics_text()
    found = set(re.findall(r"^# TYPE (radixserve_\w+ \w+)", text, re.MULTILINE))
    for name, labels in re.findall(r"^(radixserve_\w+)\{(.*)\}", text, re.MULTILINE):
        found.update(f"{name}{{{label}}}" for label in re.findall(r'(\w+)="', labels))
    return found
