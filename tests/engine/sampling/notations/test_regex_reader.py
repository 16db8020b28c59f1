import itertools
import re

import pytest

from radixserve.engine import Grammar
from radixserve.engine.sampling.notations.regex_reader import UnsupportedRegex, read_regex
from radixserve.engine.sampling.notations.regex_writer import write_pattern

TEXTS = ["".join(letters) for size in range(6) for letters in itertools.product("ab.-0", repeat=size)]


@pytest.mark.parametrize(
    "pattern",
    [
        r"^(?!\.)[a-z.]{3}$",
        r"^(?!\.)(?!.*\.\.)([a-z.-]*)[a-z]$",
        r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$",
        r"^(?!^[-+.]*$)[+-]?0*(?:\d{0,2}|(?=[\d.]{1,4}0*$)\d{0,2}\.\d{0,1}0*$)",
        r"^(?=.*[a-z])(?=.*\d).{3,4}$",
        r"^((?!ab).)*$",
        r"^(?:(?!-)[a-z-]{1,3}(?<!-)\.)+0?$",
        r"a(?!b)",
        r"(^|\.)a(?=b|$)",
        r"^a(?:b|(?!.*b)(?=\d|-\d)0?(-(?=\d)0*)?)$",
        r"^(?!(?!a)..)(?P<name>[^\W\d]+?)\Z",
        r"^[\w-]{2,}(?<=0)$|^$",
        r"^(a$|b)+",
    ],
)
def test_the_plain_pattern_matches_what_the_original_does(pattern):
    plain = re.compile(write_pattern(read_regex(pattern, search=True)))
    assert list(filter(plain.search, TEXTS)) == list(filter(re.compile(pattern).search, TEXTS))


@pytest.mark.parametrize("pattern", [r"^(.)\1$", r"\bab\b", r"(?<!ab)0", r"^(?!\b)-"])
def test_what_no_term_can_say_is_refused_or_widened(pattern):
    with pytest.raises(UnsupportedRegex):
        read_regex(pattern, search=True)
    wider = re.compile(write_pattern(read_regex(pattern, search=True, widen=True)))
    assert all(wider.search(text) for text in TEXTS if re.search(pattern, text))


@pytest.mark.parametrize(
    ("pattern", "accepted", "refused"),
    [
        (r"(?!\.)[a-z.]{3}", ["a.b"], [".ab", "a.bc"]),
        (r"(?:(?!ab)[ab])+(?=0)\d", ["bba0"], ["ab0", "a1"]),
        (r"^(?=.*\p{Lu})(?<name>[^]\uD83D\uDE00)$", ["É😀"], ["é😀"]),
    ],
)
def test_a_regex_may_look_ahead(compiled, vocabulary, pattern, accepted, refused):
    matcher, _ = compiled(Grammar("regex", pattern))
    assert [text for text in accepted + refused if vocabulary.accepts(matcher.copy(), text)] == accepted
