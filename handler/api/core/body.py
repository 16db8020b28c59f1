"""From a request's bytes to a typed object."""

import json
from bisect import bisect_left
from collections.abc import Callable, Iterator, Mapping
from types import UnionType
from typing import Annotated, Any, TypeVar, Union, get_args, get_origin

import msgspec

from radixserve.engine.types.errors import RequestError
from radixserve.handler.api.core.errors import ApiError
from radixserve.handler.api.core.json_text import JsonObject, decode_json, holding_the_gil

Body = TypeVar("Body")


class _Decoder(json.JSONDecoder):
    """`json.loads` turns bytes into text, and this reads the text in our way: within limits, and strictly."""

    def __init__(self, read: Callable[[str], JsonObject]) -> None:
        self.decode = read  # type: ignore[assignment, method-assign]


def read_object(text: str) -> JsonObject:
    if not text or text.isspace():
        raise ApiError(400, "the body is empty: POST a JSON object")
    try:
        fields: JsonObject = decode_json(text, JsonObject)
    except ValueError as error:
        raise ApiError(400, f"the body can't be read as a JSON object: {error}") from None
    return fields


def read_fields(body: bytes | None, read: Callable[[str], JsonObject] = read_object) -> JsonObject:
    """A null is a field left out. JSON has one kind of number, so 100.0 is 100."""
    if body is None:
        raise ApiError(400, "the body came as a form: send the header 'Content-Type: application/json'")
    try:
        fields = json.loads(body, cls=_Decoder, read=read)
    except UnicodeDecodeError as error:
        raise ApiError(400, f"the body is not valid UTF-8: {error.reason} at byte {error.start}") from None
    return {
        name: int(value) if isinstance(value, float) and value.is_integer() and abs(value) <= 2**53 else value
        for name, value in fields.items()
        if value is not None
    }


def parse(fields: Mapping[str, Any], shape: type[Body], strict: bool = True) -> Body:
    """Check `fields` against `shape`, dropping those it lacks. Unless `strict`, text may spell numbers."""
    try:
        with holding_the_gil():
            return msgspec.convert(fields, shape, str_keys=True, strict=strict)
    except msgspec.ValidationError as error:
        raise _blame("", fields, shape, str(error), strict) from None


def _blame(path: str, value: Any, shape: Any, problem: str, strict: bool) -> RequestError:
    """Name the innermost part that is wrong. msgspec's error has no field for its place."""
    for name, part, part_shape in _suspects(value, shape):
        if part_problem := "is required" if part is msgspec.NODEFAULT else _problem(part, part_shape, strict):
            return _blame(path + name, part, part_shape, part_problem, strict)
    return RequestError(path.lstrip("."), problem[:1].lower() + problem[1:200])


def _suspects(value: Any, shape: Any) -> Iterator[tuple[str, Any, Any]]:
    if get_origin(shape) in (Annotated, Union, UnionType):
        for option in get_args(shape):
            yield from _suspects(value, option)
    elif get_origin(shape) is list and isinstance(value, list):
        index = bisect_left(
            range(len(value)), True, key=lambda last: bool(_problem(value[: last + 1], shape))
        )
        if index < len(value):
            yield f"[{index}]", value[index], get_args(shape)[0]
    elif isinstance(value, dict) and isinstance(shape, type) and issubclass(shape, msgspec.Struct):
        for field in msgspec.structs.fields(shape):
            if field.required or field.name in value:
                yield f".{field.name}", value.get(field.name, msgspec.NODEFAULT), field.type


def _problem(value: Any, shape: Any, strict: bool = True) -> str:
    try:
        with holding_the_gil():
            msgspec.convert(value, shape, str_keys=True, strict=strict)
    except msgspec.ValidationError as error:
        return str(error)
    return ""
