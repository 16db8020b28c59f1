import pytest

from radixserve.engine.types.errors import StartupError
from radixserve.handler.cli.model_options import named_settings


def test_a_lone_model_has_only_the_settings_that_were_given():
    assert named_settings(["org/tiny"], "m", ["ray_address=head:6379"]) == {
        "m": {"model": "org/tiny", "ray_address": "head:6379"}
    }


def test_a_setting_for_one_model_wins_over_one_for_all_in_any_order():
    assignments = ["big:page_size=64", "page_size=32", "tiny:chat_template=a:b=c"]
    assert named_settings(["org/tiny", "big=org/tiny"], None, assignments) == {
        "tiny": {"model": "org/tiny", "colocated_models": "2", "page_size": "32", "chat_template": "a:b=c"},
        "big": {"model": "org/tiny", "colocated_models": "2", "page_size": "64"},
    }


@pytest.mark.parametrize(
    ("argument", "name", "model"),
    [("lr=0.1", "lr-0.1", "lr=0.1"), ("runs/lr=0.2", "lr-0.2", "runs/lr=0.2"), ("m=lr=0.1", "m", "lr=0.1")],
)
def test_a_folder_may_have_an_equals_sign_in_its_name(tmp_path, monkeypatch, argument, name, model):
    (tmp_path / "lr=0.1").mkdir()
    monkeypatch.chdir(tmp_path)
    assert named_settings([argument], None, None) == {name: {"model": model}}


@pytest.mark.parametrize(
    ("models", "name", "assignments", "words"),
    [
        (["a/m", "b/m"], None, [], "two models are named m"),
        (["a", "b"], "c", [], "--name is for a single MODEL"),
        (["a=b"], "c", [], "--name is for a single MODEL"),
        (["a b=c"], None, [], "NAME=MODEL, must be"),
        (["a="], None, [], "setting model"),
        (["a", "b"], None, ["c:page_size=32"], "no model is named 'c'; the names are a, b"),
        (["a"], None, ["a:page_size"], "KEY=VALUE"),
    ],
)
def test_a_mistake_is_named(models, name, assignments, words):
    with pytest.raises(StartupError, match=words):
        named_settings(models, name, assignments)
