import datetime
import decimal
import enum
import fractions
import ipaddress
import json
import pathlib
import random
import re
import uuid
from typing import Annotated, Any, Literal, NamedTuple

import pydantic
import pytest

from radixserve.engine import Grammar

TEXT, COUNT, NULL = {"type": "string"}, {"type": "integer"}, {"type": "null"}


def record(**properties):
    return {"type": "object", "properties": properties}


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]
    lives: int = 9


class Dog(pydantic.BaseModel):
    kind: Literal["dog", "puppy"]
    friend: "Annotated[Cat | Dog, pydantic.Field(discriminator='kind')] | None" = None


class Point(NamedTuple):
    x: int
    y: float


Colour = enum.StrEnum("Colour", ["red", "green", "blue"])
PYDANTIC_TYPES = [
    *(str, int, float, bool, None, bytes, complex, Any, Colour, Point, Cat, Dog, Cat | Dog | None),
    *(
        datetime.date,
        datetime.datetime,
        datetime.time,
        datetime.timedelta,
        decimal.Decimal,
        fractions.Fraction,
    ),
    *(
        uuid.UUID,
        pydantic.UUID1,
        pydantic.UUID4,
        pathlib.Path,
        pydantic.FilePath,
        re.Pattern,
        pydantic.SecretStr,
    ),
    *(ipaddress.IPv4Address, ipaddress.IPv6Address, ipaddress.IPv4Network, pydantic.IPvAnyAddress),
    *(pydantic.HttpUrl, pydantic.PostgresDsn, pydantic.Base64Str, pydantic.ByteSize, pydantic.Json[int]),
    *(
        pydantic.PositiveInt,
        pydantic.NegativeFloat,
        pydantic.JsonValue,
        pydantic.conint(multiple_of=3, lt=2**64),
    ),
    *(pydantic.condecimal(max_digits=5, decimal_places=2), pydantic.constr(pattern=r"^\w+$", max_length=9)),
    *(list[int], tuple[int, str], tuple[int, ...], set[Colour], frozenset[Literal[1, "a"]], dict[str, Cat]),
    *(dict[Colour, int], dict[pydantic.UUID4, int], dict[pydantic.constr(pattern="^a+$", max_length=4), int]),
    Annotated[Cat | Dog, pydantic.Field(discriminator="kind")],
]


@pytest.mark.parametrize("annotation", PYDANTIC_TYPES, ids=lambda each: str(each)[:40])
def test_what_pydantic_writes_is_enforced_in_full(compiled, vocabulary, checks, annotation):
    schema = pydantic.create_model("Reply", value=annotation).model_json_schema()
    matcher, warnings = compiled(Grammar("json_schema", schema, strict=True))
    rng = random.Random(0)
    replies = list(filter(None, (vocabulary.random_reply(matcher.copy(), rng) for _ in range(6))))
    assert replies
    assert not warnings
    assert [checks.violation(schema, reply) for reply in replies] == [None] * len(replies)


SHAPES = {**record(r=COUNT, w=COUNT, h=COUNT), "oneOf": [{"required": ["r"]}, {"required": ["w", "h"]}]}
BY_UNIT = {**record(unit=TEXT, size={}), "if": record(unit={"const": "m"}), "then": record(size=COUNT)}
TREE = {"$defs": {"n": record(next={"$ref": "#/$defs/n", "required": ["x"]}, x=COUNT)}, "$ref": "#/$defs/n"}
DRAFT_4 = {"$schema": "http://json-schema.org/draft-04/schema#", "id": "http://example.invalid/a"}
EXACT = {
    "an object takes only the keys that it declares": (record(a=COUNT), [{}, {"a": 1}], [{"a": 1, "b": 2}]),
    "unless it says otherwise": ({**record(a=COUNT), "additionalProperties": True}, [{"a": 1, "b": 2}], []),
    "or declares none": (record(), [{"b": 2}], [[]]),
    "or needs more": (
        {**record(a=COUNT), "required": ["a"], "minProperties": 2},
        [{"a": 1, "b": 2}],
        [{"a": 1}],
    ),
    "allOf declares keys together": (
        {"allOf": [record(a=COUNT), record(b=TEXT)], "required": ["c"]},
        [{"a": 1, "b": "", "c": None}],
        [{"c": 1, "d": 1}],
    ),
    "oneOf by required keys": (SHAPES, [{"r": 1, "w": 2}, {"w": 1, "h": 2}], [{}, {"r": 1, "w": 1, "h": 2}]),
    "oneOf of arrays": ({"oneOf": [{"items": TEXT}, {"items": COUNT}], "type": "array"}, [[1], ["a"]], [[]]),
    "oneOf of many constants": ({"oneOf": [{"const": i, "title": "t"} for i in range(999)]}, [998], [999]),
    "not a value": (
        {"not": {"enum": ["no", 0, None, True]}},
        ["n", "non", 0.5, False],
        ["no", 0, None, True],
    ),
    "not a pattern": ({**TEXT, "not": {"pattern": "ab"}}, ["ba"], ["cabc"]),
    "not anything": (record(a={"not": {}}), [{}], [{"a": 1}, {"a": []}]),
    "if": (BY_UNIT, [{"unit": "m", "size": 1}, {"unit": "x", "size": "big"}], [{"unit": "m", "size": "big"}]),
    "if, for a value that is no object": (
        {"if": {"required": ["a"], "not": {"required": ["b"]}}, "else": {"additionalProperties": False}},
        [False, {}, {"a": 1}],
        [{"b": 1}],
    ),
    "dependencies": (
        {**record(a=NULL, b=NULL, c={}), "dependencies": {"a": ["b"], "b": record(c=COUNT)}},
        [{"a": None, "b": None}, {"c": "x"}],
        [{"a": None}, {"b": None, "c": "x"}],
    ),
    "propertyNames": ({"propertyNames": {**TEXT, "maxLength": 2}}, [{"ab": 1}], [{"abc": 1}]),
    "listed propertyNames": ({"propertyNames": {"enum": ["a", "b"]}}, [{"a": 1, "b": 2}], [{"c": 1}]),
    "overlapping patterns": (
        {"patternProperties": {"^a": COUNT, "b$": {"minimum": 5}}, **record(ab={"maximum": 6})},
        [{"ab": 5, "a": 1, "b": "x", "acb": 7}],
        [{"ab": 4}, {"ab": 7}, {"acb": 4}, {"c": 1}],
    ),
    "uniqueItems of few values": (
        {"items": {"enum": [1, True, "a"]}, "uniqueItems": True, "type": "array"},
        [[], ["a", True, 1]],
        [[1, "a", 1]],
    ),
    "unevaluatedProperties": (
        {"allOf": [record(a=COUNT)], "unevaluatedProperties": TEXT},
        [{"a": 1, "b": "x"}],
        [{"a": 1, "b": 1}],
    ),
    "look-ahead": ({**TEXT, "pattern": r"^(?!\.)[a-z.]{3}$"}, ["a.b"], [".ab"]),
    "an unknown format": ({**TEXT, "format": "path"}, ["any thing"], [1]),
    "dates": ({**TEXT, "format": "date"}, ["2024-02-29", "2023-12-31"], ["2023-02-29", "0000-01-01"]),
    "times": ({"format": "date-time"}, ["2000-02-29T23:59:59.5Z"], ["2000-01-01T10:00:60Z"]),
    "huge bounds": ({"type": "number", "minimum": -1.7e308, "maximum": 1.7e308}, [-1.5, 10**18], []),
    "a bound that no float holds": ({**COUNT, "minimum": 2**53 + 1}, [2**53 + 9], [2**53]),
    "a cycle with siblings": (TREE, [{"next": {"next": {"x": 1}, "x": 2}}], [{"next": {}}]),
    "draft 4": (
        {
            **DRAFT_4,
            "items": [{"$ref": "a#n"}],
            "definitions": {"n": {"id": "#n", "minimum": 1, "exclusiveMinimum": True}},
        },
        [[2, 0]],
        [[1]],
    ),
    "1,000 optional properties": (
        record(all=record(**{f"{i * 7919 % 1000}th": COUNT for i in range(1000)})),
        [{"all": {"0th": 1, "919th": 2, "81th": 3}}, {"all": {}}],
        [{"all": {"1000th": 1}}],
    ),
}


@pytest.mark.parametrize("name", EXACT)
def test_what_has_an_equivalent_is_enforced(compiled, vocabulary, name):
    schema, accepted, refused = EXACT[name]
    matcher, _ = compiled(Grammar("json_schema", schema, strict=True))
    allowed = [value for value in accepted + refused if vocabulary.accepts(matcher.copy(), json.dumps(value))]
    assert json.dumps(allowed) == json.dumps(accepted)


def test_an_escape_cannot_disguise_a_declared_key(compiled, vocabulary):
    matcher, _ = compiled(Grammar("json_schema", {**record(a=COUNT), "additionalProperties": TEXT}))
    assert vocabulary.accepts(matcher.copy(), r'{"b\n": "x"}')
    assert not vocabulary.accepts(matcher.copy(), r'{"\u0061": "x"}')


FLAGS = {f"flag{index}": NULL for index in range(24)}
INEXACT = {
    "uniqueItems": (pydantic.TypeAdapter(set[int]).json_schema(), [1, 1], ["a"]),
    "contains": ({"type": "array", "contains": COUNT, "maxItems": 1}, [], [1, 2]),
    "pattern": ({**TEXT, "pattern": r"^([a-z])\1$"}, "ab", "1"),
    "not": ({**COUNT, "not": {"multipleOf": 2}}, 2, "a"),
    "oneOf": ({"oneOf": [COUNT, {"type": "number"}]}, 1, "a"),
    "maxProperties": ({**record(**FLAGS), "maxProperties": 2}, dict.fromkeys(FLAGS), {"a": 1}),
    "const": ({"const": 2**53 + 1}, 2**53 + 1, "a"),
    "dependentRequired": (
        {**record(**FLAGS), "dependentRequired": {f"flag{i}": [f"flag{i + 12}"] for i in range(12)}},
        {"flag11": None},
        {"flag0": None},
    ),
}


@pytest.mark.parametrize("keyword", INEXACT)
def test_the_rest_is_told_of_or_with_strict_refused(compiled, vocabulary, keyword):
    inner, accepted, refused = INEXACT[keyword]
    schema = {**record(a={"$ref": "#/$defs/x~1y"}), "$defs": {"x/y": inner, "unused": {"contains": {}}}}
    matcher, warnings = compiled(Grammar("json_schema", schema))
    assert warnings == [f"{keyword} at #/$defs/x~1y is not enforced"]
    assert vocabulary.accepts(matcher.copy(), json.dumps({"a": accepted}))
    assert not vocabulary.accepts(matcher.copy(), json.dumps({"a": refused}))
    with pytest.raises(ValueError, match=rf"strict is set.*{keyword} at #/\$defs/x~1y"):
        compiled(Grammar("json_schema", schema, strict=True))


def test_a_count_that_a_repeated_key_would_break_is_told_of_but_not_refused(compiled):
    _, warnings = compiled(Grammar("json_schema", {"type": "object", "minProperties": 2}, strict=True))
    assert warnings == ["minProperties at # is not enforced"]


def test_warnings_are_limited(compiled):
    _, warnings = compiled(Grammar("json_schema", record(**{str(i): {"contains": {}} for i in range(150)})))
    assert warnings[100:] == ["50 more keywords are not enforced"]


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        (record(a={"type": "text"}), "type at #/properties/a must be one or more of null, "),
        (record(a={**TEXT, "maxLength": -1}), "maxLength at #/properties/a must be an integer from 0"),
        (record(a={"pattern": "(a"}), "pattern at #/properties/a is not a regular expression: missing"),
        ({"additionalProperties": {"type": 1}}, "type at #/additionalProperties must be"),
        (record(a="string"), "properties at # holds 'string', which is not a schema"),
        ({"items": {"$ref": "#/$defs/lost"}}, r"\$ref at #/items names '#/\$defs/lost', which is not in"),
        ({"anyOf": [TEXT, {"$ref": "#"}]}, "the schema at # refers to itself"),
        ({**record(a={**TEXT, "enum": [1]}), "required": ["a"]}, "no value satisfies"),
        (
            record(**{str(i): NULL for i in range(1001)}),
            "at # has 1001 optional properties; the limit is 1000",
        ),
    ],
)
def test_a_mistake_is_named_with_its_path(compiled, schema, message):
    with pytest.raises(ValueError, match=message):
        compiled(Grammar("json_schema", schema))
