import itertools
import random

import pytest

from radixserve.engine import Grammar
from radixserve.engine.sampling.notations import lexemes
from radixserve.engine.sampling.notations.gbnf import gbnf_to_lark

SUMS = r"""
root ::= term "\n"
term ::= num | "(" term ")"
num  ::= [0-9]+ [ \n]*
"""
LISTS = r"""
# Space may follow anything, so that it often comes twice.
root  ::= value space
value ::= (word | text | "nil" | "nil-or" [a-z] | "[" space (value ("," space value)*)? "]") space
word  ::= [a-z] [a-z0-9]{0,30}
text  ::= "'" ([^'\\] | "\\" ['n])* "'"
space ::= ([ \n] space)?
"""
LONGEST = 5


@pytest.mark.parametrize(
    ("grammar", "accepted", "refused"),
    [
        (SUMS, ["12\n", "12 \n\n", "((1\n))\n"], ["12", "(1\n"]),
        (r"root ::= [\U0001F600-\U0001F64F]+ " + r'"\U0001F44D\u00e9\x41"', ["😀🙏👍éA"], ["a👍éA"]),
        (r'root ::= [\u0000-\u0020] "\[\]\-" [a\-c] [+-]', ["\t[]--+", " []-c-"], ["\t[]-b+"]),
        ("root ::= [a&&b] [[:x] [~~] [a^]", ["&[~^", "a:~a"], ["&&~^"]),
        ("root ::= . .", ["\n😀"], ["a"]),
        ('root ::= "a"{2}{1,2} "b"+? "c"{ 1 , }', ["aac", "aaaabbcc"], ["aaac", "aa"]),
        (
            'root ::= start Start a-b a_b\nstart ::= "1"\nStart ::= "2"\na-b ::= "3"\na_b ::= "4"',
            ["1234"],
            [],
        ),
        ('root ::= 1st\n1st ::= "a"\n    | "b" # why\n    | ', ["a", "b", ""], ["ab"]),
        ('\ufeffroot ::= "a" b\r\nb ::= "#" [#]\r\n', ["a##"], ["a"]),
        ('root ::= "a"+ endless | "c"\nendless ::= endless+', ["c"], ["a"]),
        ('root ::= root "a" | "b"', ["b", "baa"], ["a"]),
        ('root ::= ("a" | "abc") "bd" | "(" root ")"', ["abd", "(abcbd)"], ["abc"]),
        ('root ::= "(" list ")" | root root\nlist ::= "x" | "x" list', ["(" + "x" * 3000 + ")"], ["()"]),
    ],
)
def test_gbnf_means_what_it_does_in_llama_cpp(compiled, vocabulary, grammar, accepted, refused):
    matcher, _ = compiled(Grammar("grammar", grammar))
    assert [text for text in accepted + refused if vocabulary.accepts(matcher.copy(), text)] == accepted


@pytest.mark.parametrize("has_time", [True, False])
@pytest.mark.parametrize("grammar", [SUMS, LISTS])
def test_a_grammar_accepts_its_own_sentences(compiled, vocabulary, checks, monkeypatch, grammar, has_time):
    if not has_time:
        monkeypatch.setattr(lexemes, "_MAX_WORK", 0)
    matcher, _ = compiled(Grammar("grammar", grammar))
    for sentence in checks.random_sentences(grammar, 100, random.Random(0)):
        assert vocabulary.accepts(matcher.copy(), sentence), sentence


@pytest.mark.parametrize("grammar", [LISTS, 'root ::= part+\npart ::= [^()]+ | "(" part* ")"'])
def test_free_text_stays_one_lexeme_where_it_cannot_overrun(grammar):
    lines = gbnf_to_lark(grammar, {}, []).splitlines()
    assert {line[0] for line in lines if "U0010ffff" in line} == {"T"}


def joined(firsts, seconds):
    return {a + b for a in firsts for b in seconds if len(a) + len(b) <= LONGEST}


def random_expression(rng, depth):
    """Its text, and a function from each rule's short sentences to its own."""
    kind = rng.randrange(7) if depth else rng.randrange(3)
    if kind == 0:
        word = "".join(rng.choices("abc", k=rng.randint(1, 3)))
        return f'"{word}"', lambda _: {word}
    if kind == 1:
        letters = rng.sample("abc", 2)
        return f"[{''.join(letters)}]", lambda _: set(letters)
    if kind == 2:
        name = rng.choice(["root", "x", "y"])
        return name, lambda rules: rules[name]
    (first, of_first), (second, of_second) = (random_expression(rng, depth - 1) for _ in range(2))
    if kind in (3, 4):
        return f"{first} {second}", lambda rules: joined(of_first(rules), of_second(rules))
    if kind == 5:
        return f"({first} | {second})", lambda rules: of_first(rules) | of_second(rules)
    suffix, least, most = rng.choice([("*", 0, 5), ("+", 1, 5), ("?", 0, 1), ("{2,3}", 2, 3)])

    def of_repeats(rules):
        powers = list(itertools.accumulate([of_first(rules)] * most, joined, initial={""}))
        return set().union(*powers[least:])

    return f"({first}){suffix}", of_repeats


@pytest.mark.parametrize("seed", range(3))
def test_random_grammars_accept_exactly_their_sentences(compiled, vocabulary, seed):
    rng = random.Random(seed)
    texts = [
        "".join(letters) for size in range(LONGEST + 1) for letters in itertools.product("abc", repeat=size)
    ]
    for _ in range(25):
        rules = {name: [random_expression(rng, 3), random_expression(rng, 1)] for name in ("root", "x", "y")}
        grammar = "\n".join(
            f"{name} ::= {first} | {second}" for name, ((first, _), (second, _)) in rules.items()
        )
        sentences, before = {name: set() for name in rules}, None
        while sentences != before:
            before = sentences
            sentences = {name: set().union(*(of(before) for _, of in each)) for name, each in rules.items()}
        if sentences["root"]:
            matcher, _ = compiled(Grammar("grammar", grammar))
            accepted = {text for text in texts if vocabulary.accepts(matcher.copy(), text)}
            assert accepted == {text for text in sentences["root"] if len(text) <= LONGEST}, grammar


@pytest.mark.parametrize(
    ("grammar", "message"),
    [
        ('top ::= "a"', "no rule named 'root'"),
        ('root ::= "a" b', "no rule named 'b'"),
        ('root ::= "a"\nb ::= ("c"', r"line 2: expected '\)'"),
        ('root ::= "a', "line 1: expected a character"),
        (r'root ::= "\q"', "known escape"),
        ("root ::= [z-a]", "ends before it starts"),
        ('root ::= "a"{3,2}', "wrong order"),
        ('root ::= "a" root', "matches no text"),
        ("root ::= <no such token>", "is not one token"),
        ('root = "a"', "expected a rule"),
    ],
)
def test_a_mistake_is_named(compiled, grammar, message):
    with pytest.raises(ValueError, match=message):
        compiled(Grammar("grammar", grammar))
