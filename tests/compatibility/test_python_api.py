"""The names, arguments and settings of release 0.1.0 are all still there. More may be added."""

import builtins
import re

import pytest

import radixserve.engine
from radixserve.engine import LLM, RequestError, SamplingParams, StartupError
from tests.compatibility import surface
from tests.compatibility.released import recorded
from tests.handler.servers import ROOT

RELEASED = recorded("surface")
METHODS_WITH_A_MODEL = ("draft", "medusa", "redrafter", "eagle")


def positional(arguments):
    return [each for each in arguments if ": positional" in each]


@pytest.mark.parametrize(("name", "released"), RELEASED["classes"].items(), ids=RELEASED["classes"])
def test_a_class_takes_the_calls_that_it_took(name, released):
    assert name in radixserve.engine.__all__
    kind = getattr(radixserve.engine, name)
    assert issubclass(kind, getattr(builtins, released["base"]))
    for method, before in released["methods"].items():
        now = surface.arguments(getattr(kind, method))
        assert set(before) <= set(now)
        assert positional(now)[: len(positional(before))] == positional(before)
        assert all(" = " in added or "variadic" in added for added in set(now) - set(before))


def test_results_keep_their_attributes(llama):
    for name, value in surface.results(LLM(llama)).items():
        assert set(RELEASED["results"][name]) <= set(surface.public_names(value))


def test_a_refusal_keeps_its_attributes():
    with pytest.raises(RequestError) as refusal:
        SamplingParams(n=0)
    assert refusal.value.field == "n"
    assert str(refusal.value) == f"n: {refusal.value.message}"


@pytest.mark.parametrize(("name", "released"), RELEASED["settings"].items(), ids=RELEASED["settings"])
def test_a_setting_takes_its_default_its_choices_and_the_ends_of_its_range(tmp_path, name, released):
    """Settings are checked first, so a complaint about the model means that they have passed."""
    missing = str(tmp_path / "missing")
    with pytest.raises(StartupError, match="unknown setting"):
        LLM(missing, **{f"{name}_misspelt": released["default"]})
    for value in (released["default"], *released["values"]):
        needed = {"speculative.model": "any"} if value in METHODS_WITH_A_MODEL else {}
        with pytest.raises(StartupError, match=re.escape(missing)):
            LLM(missing, **{name: value}, **needed)


def test_the_manual_gives_the_released_defaults():
    released = {name: each["documented"] for name, each in RELEASED["settings"].items() if each["documented"]}
    assert released.items() <= surface.documented_defaults(ROOT / "docs/settings.md").items()
