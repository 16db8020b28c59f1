import json

import pytest
import torch

from radixserve.engine.training.examples import DEPTH, Examples
from radixserve.engine.training.prompts import choose_prompts
from radixserve.engine.training.replies import RecordedReply
from radixserve.engine.training.student import TEMPERATURE
from radixserve.engine.training.teacher import Teacher
from radixserve.engine.training.trainer import STUDENTS, read_history
from radixserve.engine.types.errors import StartupError
from radixserve.engine.types.settings import Settings
from tests.engine.helpers import generate, load_reference, make_engine, random_prompt
from tests.engine.speculation.heads import formats
from tests.engine.training.helpers import METHODS, predictable_model, train, trained_head
from tests.tiny_models import VOCAB_SIZE, save_tiny_model

PROMPTS = [[5, 6], "The quick brown fox", [{"role": "user", "content": "Hello"}]]


@pytest.fixture
def model(tmp_path_factory):
    return predictable_model(tmp_path_factory)


def some_replies(teacher, prompts, num_steps):
    steps = iter(range(num_steps, -1, -1))
    return list(teacher.generate(prompts, 0, lambda: next(steps) > 0))


@pytest.mark.parametrize("method", METHODS)
def test_drafts_are_accepted_on_unseen_prompts(model, method):
    folder, report = trained_head(model, method)
    assert report.acceptance.tokens_per_step > 1.3
    assert json.loads((folder / "config.json").read_text())["radixserve_format"] == 1
    speculative = {"method": method, "model": folder, "adaptive": False, "max_nodes": 3}
    engine = make_engine(model, speculative=speculative)
    assert generate(engine, random_prompt(9), max_tokens=60, ignore_eos=True).usage.accepted_draft_tokens > 12


def test_methods_share_replies(model):
    reports = [trained_head(model, method)[1] for method in METHODS]
    first, second, third = sorted(report.generating_seconds for report in reports)
    assert first > second - first > third - second  # each had fewer left to generate
    assert len(list((model / "replies").iterdir())) == 1


def test_recorded_states_are_the_models_even_under_a_cached_prefix(tiny_model):
    prompts = [[*random_prompt(20), 5 + number] for number in range(3)]
    replies = some_replies(Teacher(Settings(tiny_model, kv_dtype="float32"), "eagle"), prompts, 6)
    assert len(replies) >= 48
    assert len({tuple(reply.token_ids.tolist()) for reply in replies}) > 3
    reference = load_reference(tiny_model)
    for reply in replies[:4]:
        first, second, final = reference(reply.token_ids[None, :-1], output_hidden_states=True).hidden_states
        expected = torch.cat([final, first, second], dim=2)[0]
        torch.testing.assert_close(reply.states.float(), expected, atol=0.01, rtol=0.01)


@pytest.mark.parametrize("method", METHODS)
@torch.no_grad()
def test_a_student_computes_what_its_export_means(tmp_path, method):
    folder = save_tiny_model(tmp_path, num_hidden_layers=8)
    target, reference = Teacher(Settings(str(folder)), method).target(), load_reference(folder)
    texts = [tuple(random_prompt(12, seed)) for seed in range(2)]
    hidden = [reference(torch.tensor([text[:-1]]), output_hidden_states=True).hidden_states for text in texts]
    states = [torch.cat([each[layer][0] for layer in (8, 2, 4, 5)], dim=1) for each in hidden]
    examples = Examples.gather(list(map(RecordedReply, map(torch.tensor, texts), states, (5, 3))), target)
    student = STUDENTS[method](target)
    for parameter in student.parameters():
        parameter.normal_(std=0.12)
    paper = formats.Reference(reference, *student.export(list(range(VOCAB_SIZE))))
    predict = getattr(paper, "eagle3" if method == "eagle" else method)
    for depth, predicted in enumerate(student(examples)):
        for row, root in enumerate(range(4, 11 - DEPTH)):
            expected = predict(texts[0][: root + 2], texts[0][root + 2 : root + 2 + depth])
            torch.testing.assert_close(
                predicted[row] @ target.head.T / TEMPERATURE, expected, atol=1e-3, rtol=1e-3
            )


def test_a_second_run_goes_on_from_the_first_within_its_own_time(model, tmp_path, tiny_model):
    first, _ = train(model, "medusa", tmp_path, 70, prompts=PROMPTS)
    second, time_left = train(model, "medusa", tmp_path, 40, prompts=PROMPTS)
    assert 0 < first.num_steps < second.num_steps
    assert first.training_seconds < second.training_seconds
    assert first.num_reply_tokens < second.num_reply_tokens
    assert time_left >= -3  # the few readings of the clock after the last step
    with pytest.raises(StartupError, match="holds a head for medusa"):
        train(model, "eagle", tmp_path, 40)
    with pytest.raises(StartupError, match="a head for another model"):
        train(tiny_model, "medusa", tmp_path, 40)


def test_an_interrupted_run_keeps_its_work(model, tmp_path):
    def interrupt(stage, detail=""):
        if detail.startswith("step 2"):
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        train(model, "redrafter", tmp_path, 70, interrupt, prompts=PROMPTS)
    assert read_history(tmp_path / "training" / "state.safetensors")["steps"] == "2"
    assert generate(make_engine(model, speculative={"method": "redrafter", "model": tmp_path}), [5]).token_ids


def test_refusals(model, tmp_path):
    with pytest.raises(StartupError, match="holds a model that can't be resumed"):
        train(model, "eagle", model, 100)
    with pytest.raises(StartupError, match="--minutes is too short"):
        train(model, "eagle", tmp_path, 3)
    with pytest.raises(StartupError, match="at least two different prompts"):
        train(model, "eagle", tmp_path, 100, prompts=["a", "a"])
    with pytest.raises(StartupError, match=r"prompt '\[512\]'.*from 0 to 511"):
        train(model, "eagle", tmp_path, 100, prompts=["a", [512]])


@pytest.mark.parametrize("given", [None, [str(number % 50) for number in range(200)]])
def test_held_out_prompts_are_never_trained_on(given):
    trained, held_out = choose_prompts(given)
    assert held_out
    assert not set(map(repr, trained)) & set(map(repr, held_out))
    assert choose_prompts(given) == (trained, held_out)
