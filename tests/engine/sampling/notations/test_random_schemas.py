"""Random schemas over a few names and values, held to `jsonschema` in both directions."""

import random

import jsonschema
import pytest

from radixserve.engine import Grammar
from radixserve.engine.sampling.notations.schema_writer import rewrite_schema

NAMES = ["a", "b", "ab"]
SCALARS = [None, True, False, 0, 1, 2, -3, 1.5, "", "a", "b", "ab", "ba", "abc"]
PATTERNS = ["^a", "b", "^[ab]*$", "^(?!a)", "^(?=.*a).{2}$"]
TYPES = ["null", "boolean", "integer", "number", "string", "array", "object"]


def random_value(rng, depth=2):
    kind = rng.randrange(4) if depth else 0
    if kind == 1:
        return [random_value(rng, depth - 1) for _ in range(rng.randrange(4))]
    if kind == 2:
        return {name: random_value(rng, depth - 1) for name in rng.sample([*NAMES, "c"], rng.randrange(4))}
    return rng.choice(SCALARS)


def random_schema(rng, depth=3, is_in_value=False):
    def same():
        return random_schema(rng, depth - 1, is_in_value)

    def inner():
        return rng.random() < 0.8 if rng.random() < 0.2 else random_schema(rng, depth - 1, True)

    def names():
        return rng.sample(NAMES, rng.randint(1, 2))

    def one(keywords, value):
        return {rng.choice(keywords.split()): value}

    plain = [
        lambda: {"type": rng.choice(TYPES)},
        lambda: {"type": rng.sample(TYPES, 3)},
        lambda: {"enum": [random_value(rng, 1) for _ in range(3)]},
        lambda: {"const": rng.choice(SCALARS)},
        lambda: one("minimum maximum exclusiveMinimum exclusiveMaximum multipleOf", rng.randint(1, 2)),
        lambda: one("minLength maxLength minItems maxItems minProperties maxProperties", rng.randrange(3)),
        lambda: {"pattern": rng.choice(PATTERNS)},
        lambda: {"required": names()},
        lambda: {"uniqueItems": True},
        lambda: {"dependentRequired": {rng.choice(NAMES): names()}},
        lambda: {"$ref": "#"} if is_in_value else {},
    ]
    nested = [
        lambda: one("allOf anyOf oneOf oneOf", [same() for _ in range(rng.randint(1, 3))]),
        lambda: one("allOf anyOf oneOf oneOf", [same(), same()]),
        lambda: {"not": same()},
        lambda: {"if": same(), "then": same(), "else": same()},
        lambda: {"dependentSchemas": {rng.choice(NAMES): same()}},
        # Left unsaid, additionalProperties would close the object, and so refuse some valid values.
        lambda: {
            "properties": {name: inner() for name in names()},
            "additionalProperties": rng.random() < 0.7,
        },
        lambda: {"patternProperties": {rng.choice(PATTERNS): inner()}, "additionalProperties": inner()},
        lambda: one("items items propertyNames additionalProperties contains", inner()),
        lambda: {"prefixItems": [inner(), inner()]},
    ]
    schema = {}
    for _ in range(rng.randint(1, 3)):
        schema |= rng.choice(nested if depth and rng.random() < 0.6 else plain)()
    return schema


@pytest.mark.parametrize("seed", range(2))
def test_a_rewritten_schema_means_the_same_unless_it_warns(seed, compiled, vocabulary, checks):
    rng = random.Random(seed)
    values = [random_value(rng) for _ in range(60)]
    num_exact = 0
    for _ in range(60):
        schema = random_schema(rng)
        valid = list(map(jsonschema.Draft202012Validator(schema).is_valid, values))
        try:
            rewritten, unenforced, approximate = rewrite_schema(schema)
        except ValueError:
            assert not any(valid), schema
            continue
        allowed = map(jsonschema.Draft202012Validator(rewritten).is_valid, values)
        for value, is_valid, is_allowed in zip(values, valid, allowed, strict=True):
            assert is_allowed == is_valid or (is_allowed and unenforced), (schema, value)
        if not (unenforced or approximate):
            num_exact += 1
            matcher, _ = compiled(Grammar("json_schema", schema))
            for _ in range(3):
                reply = vocabulary.random_reply(walker := matcher.copy(), rng)
                assert not walker.error, schema
                assert reply is None or checks.violation(schema, reply) is None, (schema, reply)
    assert num_exact > 20
