"""Lists the public surface of release 0.1.0, from that release's own definitions. See README.md."""

import dataclasses
import json
import tempfile
from pathlib import Path
from typing import Literal, get_args, get_origin

import msgspec
import typer

import radixserve.engine
from radixserve.engine import settings as definitions
from radixserve.handler.api import schema
from radixserve.handler.cli import app
from radixserve.handler.train_drafter import Method
from tests.compatibility import surface
from tests.compatibility.released import RELEASE, recorded, serving_archive, unpack_llama
from tests.handler.servers import wait_for

BODIES = {
    "completions": schema.CompletionBody,
    "chat/completions": schema.ChatBody,
    "tokenize": schema.TokenizeBody,
    "detokenize": schema.DetokenizeBody,
    "cache/events": schema.CacheEventsBody,
}
REFUSED_FIELDS = {"audio", "function_call", "structural_tag", "whitespace_pattern"}


def list_classes():
    classes = {}
    for name in radixserve.engine.__all__:
        kind = getattr(radixserve.engine, name)
        methods = [key for key, value in vars(kind).items() if callable(value) and not key.startswith("_")]
        methods += ["__init__"] if "__init__" in vars(kind) else []
        classes[name] = {
            "base": kind.__base__.__name__,
            "methods": {method: surface.arguments(getattr(kind, method)) for method in methods},
        }
    return classes


def list_settings():
    defaults = dict(definitions.flatten_keys(dataclasses.asdict(definitions.Settings("any"))))
    manual = surface.documented_defaults(Path(definitions.__file__).resolve().parents[1] / "docs/settings.md")
    settings = {}
    for name, hint in definitions.SETTING_TYPES.items():
        values = get_args(hint) if get_origin(hint) is Literal else definitions._RANGES.get(name, ())
        values = definitions.PAGE_SIZES if name == "page_size" else values
        settings[name] = {
            "default": defaults[name],
            "documented": None if defaults[name] is None else manual[name],
            "values": [value for value in values if value is not None],
        }
    del settings["model"]
    return settings


def list_commands():
    commands = {}
    for name, command in typer.main.get_command(app).commands.items():
        commands[name] = [
            {
                "names": each.opts if each.param_type_name == "option" else [each.metavar or each.name],
                "required": each.required,
                "default": None if each.default is None or each.default is False else str(each.default),
                "variable": each.envvar,
                "choices": list(Method) if each.name == "method" else [],
            }
            for each in command.params
        ]
    return commands


def walk(given, parsed, path=()):
    """The path of each field of a body, and the name that the release's schema has for it."""
    if isinstance(parsed, msgspec.Struct):
        for name, value in given.items():
            owner = [kind for kind in type(parsed).__mro__ if name in vars(kind).get("__annotations__", ())]
            yield [*path, name], (owner[0], name)
            yield from walk(value, getattr(parsed, name), (*path, name))
    elif isinstance(parsed, list):
        for index, pair in enumerate(zip(given, parsed, strict=True)):
            yield from walk(*pair, (*path, index))


def list_request_fields():
    """Each field once for each route, under a request that has it."""
    fields, seen = {}, set()
    for name, request in recorded("requests").items():
        if (kind := BODIES.get(request["route"])) and name != "tokenize a chat":
            for path, field in walk(request["body"], msgspec.convert(request["body"], kind, str_keys=True)):
                if (kind, field) not in seen:
                    fields.setdefault(name, []).append(".".join(map(str, path)))
                seen.add((kind, field))
    kinds = [kind for kind in vars(schema).values() if getattr(kind, "__module__", "") == schema.__name__]
    declared = {(kind, name) for kind in kinds for name in kind.__annotations__ if name not in REFUSED_FIELDS}
    assert declared == {field for _, field in seen}, declared - {field for _, field in seen}
    return fields


def list_all(scratch):
    results = surface.results(radixserve.engine.LLM(unpack_llama(scratch / "llama")))
    with serving_archive(scratch) as server:
        replies = {
            name: sorted(surface.reply_shape(server, each)) for name, each in recorded("requests").items()
        }
        wait_for(lambda: server.metrics()["radixserve_finished_requests_total"])
        metrics = sorted(surface.metrics(server))
    return {
        "classes": list_classes(),
        "results": {name: surface.public_names(value) for name, value in results.items()},
        "settings": list_settings(),
        "commands": list_commands(),
        "request_fields": list_request_fields(),
        "replies": replies,
        "metrics": metrics,
    }


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        (RELEASE / "surface.json").write_text(json.dumps(list_all(Path(folder)), indent=1) + "\n")
