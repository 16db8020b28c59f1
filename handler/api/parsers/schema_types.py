"""Which types a schema gives an argument, for formats that write a string and a number alike."""

from collections.abc import Iterator, Mapping
from typing import Any

_TYPE_NAMES = {str: "string", bool: "boolean", int: "number", float: "number", list: "array", dict: "object"}


def type_name(value: object) -> str:
    return _TYPE_NAMES.get(type(value), "null")


def argument_types(parameters: Mapping[str, Any], name: str) -> set[str]:
    """Empty if the schema doesn't say. An integer counts as a number."""
    declared, undeclared = [], []
    for each in _alternatives(parameters, [parameters]):
        if isinstance(properties := each.get("properties"), dict) and name in properties:
            declared.append(properties[name])
        undeclared.append(each.get("additionalProperties"))
    types: set[str] = set()
    for each in _alternatives(parameters, declared or undeclared):
        listed = [each["const"]] if "const" in each else _as_list(each.get("enum"))
        types.update(map(type_name, listed) if listed else map(str, _as_list(each.get("type"))))
    return {"number" if each == "integer" else each for each in types}


def _alternatives(root: Mapping[str, Any], schemas: list[Any]) -> Iterator[Mapping[str, Any]]:
    """Those schemas, and each that they refer to or combine, once."""
    pending, seen = list(schemas), set()
    while pending:
        if not isinstance(schema := pending.pop(), dict) or id(schema) in seen:
            continue
        seen.add(id(schema))
        yield schema
        for keyword in ("anyOf", "oneOf", "allOf"):
            pending += _as_list(schema.get(keyword))
        if isinstance(reference := schema.get("$ref"), str):
            target: Any = root
            for step in reference.split("/")[1:]:
                key = step.replace("~1", "/").replace("~0", "~")
                target = target.get(key) if isinstance(target, dict) else None
            pending.append(target)


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]
