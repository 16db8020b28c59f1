"""Whatever breaks in a step, the innocent get the replies that they get from a sound engine."""

import itertools
from operator import attrgetter

import pytest
import torch

from radixserve.engine import LLM, Grammar, SamplingParams
from radixserve.engine.llm import gather
from radixserve.engine.requests.choice import Choice
from radixserve.engine.runner.sampler import PendingSamples
from radixserve.engine.types.errors import EngineFailure
from radixserve.engine.types.faults import catch_fault
from tests.engine.helpers import gpu_style_platform, make_engine, random_prompt, run, submit
from tests.engine.speculation.heads import formats

STEM = random_prompt(37)
SECRET = "the user's secret"
POISON = 401  # a token that no other prompt has


def job(prompt, **options):
    return prompt, SamplingParams(**{"max_tokens": 14, "seed": 1, "ignore_eos": True, **options})


JOBS = [
    job(STEM, n=3, logprobs=1),
    job([*STEM[:21], 5, 6], temperature=0, logit_bias={7: 9, 8: 9}),
    job(random_prompt(70, seed=1), prompt_logprobs=1, max_tokens=3),
    job(random_prompt(9, seed=2), stop=["e ", "th"]),
    job([*STEM, 9], max_tokens=0),
    job(
        STEM[:30], grammar=Grammar("regex", "(The|the)e? (quick|qui) brown [a-z]{1,3}umps"), ignore_eos=False
    ),
]
STAGES = {
    "match": ("scheduler.cache", "match_prefix"),
    "reserve": ("scheduler.cache", "reserve"),
    "schedule": ("scheduler", "schedule"),
    "restore": ("connector.restorer", "_install_fetched"),
    "begin": ("runner", "begin"),
    "copy": ("runner.forward.kv_store", "prepare"),
    "forward": ("runner.forward", "run"),
    "sample": ("runner._sampler", "sample"),
    "fork": ("scheduler.cache", "fork"),
    "cache": ("scheduler.cache", "cache_tokens"),
    "advance": ("scheduler", "advance"),
    "read": (PendingSamples, "read"),
    "move": ("runner.forward.kv_store", "move_tokens"),
    "free": ("scheduler.cache", "free"),
    "save": ("connector.mover", "gather"),
}
salts = map(str, itertools.count())


def essence(completions):
    return [(each.error, each.choices, each.prompt_logprobs) for each in completions]


def serve(engine, jobs, salt=None):
    """Like `run`, but requests may fail, and a hang is counted in steps."""
    completions = dict(submit(engine, *each, salt) for each in jobs)
    for _ in range(3000):
        for output in engine.step():
            completion = completions[output.request_id]
            assert (completion.error, completion.usage) == (None, None)
            gather(completion, output)
        if not engine.has_work:
            break
    scheduler = engine.scheduler
    assert (engine.has_work, scheduler.running, len(scheduler.waiting)) == (False, [], 0)
    scheduler.cache.check_integrity()
    assert not any(pool.num_locked for pool in scheduler.cache.pools)
    assert sorted(scheduler._free_slots) == list(range(engine.runner.forward.kv_store.num_slots))
    return list(completions.values())


def break_call(patch, engine, stage, fails, after=False, error=RuntimeError):
    """Make a call raise whenever `fails(*arguments)`. Returns a list with an item for each time it did."""
    owner, name = stage
    owner = attrgetter(owner)(engine) if isinstance(owner, str) else owner
    real, raised = getattr(owner, name), []

    def broken(*arguments, **options):
        if not fails(*arguments):
            return real(*arguments, **options)
        if after:
            real(*arguments, **options)
        raised.append(name)
        raise error(SECRET)

    patch.setattr(owner, name, broken)
    return raised


def at_calls(*numbers):
    count = itertools.count()
    return lambda *_: next(count) in numbers


def always(*_):
    return True


@pytest.fixture(scope="module")
def expected(tiny_model):
    return essence(run(make_engine(tiny_model), JOBS))


@pytest.fixture(scope="module")
def build(tiny_model, tmp_path_factory):
    def build_engine(setup, **settings):
        folder = tmp_path_factory.mktemp(setup)
        settings = {
            "kv_cache_tokens": 160,
            "max_batch_tokens": 48,
            "offload": {"host_bytes": 10**6},
            **settings,
        }
        if setup == "overlap":
            return make_engine(tiny_model, gpu_style_platform(48), **settings)
        model = {"draft": tiny_model, "eagle": formats.save(folder, *formats.eagle1())}.get(setup)
        return make_engine(
            tiny_model, speculative={"method": setup, "model": model, "adaptive": False}, **settings
        )

    return build_engine


@pytest.fixture(scope="module", params=["none", "overlap", "eagle"])
def engine(request, build):
    """One for many tests, so that what a fault leaves behind shows up in the next."""
    return build(request.param)


@pytest.mark.parametrize("stage", STAGES)
def test_a_passing_fault_fails_nobody(engine, expected, monkeypatch, stage):
    salt = next(salts)
    for number, after in [(0, False), (5, True)]:
        engine.speculator._num_resting_steps = 0
        with monkeypatch.context() as patch:
            raised = break_call(patch, engine, STAGES[stage], at_calls(number), after)
            assert essence(serve(engine, JOBS, salt)) == expected
        assert raised or after


@pytest.mark.parametrize("error", [ValueError, MemoryError])
@pytest.mark.parametrize("stage", ["admission", "prompt", "reply", "token"])
def test_only_the_culprit_fails(engine, expected, monkeypatch, caplog, stage, error):
    def is_poisoned(choice):
        return choice.token_ids[0] == POISON

    def reaches(position):
        return lambda step, *_: any(is_poisoned(c.sequence) and c.stop > position for c in step.chunks)

    target, fails = {
        "admission": ((Choice, "is_ready"), lambda choice, _: is_poisoned(choice)),
        "prompt": (STAGES["forward"], reaches(55)),
        "reply": (STAGES["advance"], reaches(63)),
        "token": ((Choice, "accept"), lambda choice, *_: is_poisoned(choice) and choice.index == 1),
    }[stage]
    break_call(monkeypatch, engine, target, fails, error=error)
    poisoned = job([POISON, *random_prompt(59, seed=3)], n=2)
    first, culprit, *others, second_culprit = serve(
        engine, [JOBS[0], poisoned, *JOBS[1:], poisoned], next(salts)
    )
    assert essence([first, *others]) == expected
    assert culprit.error == second_culprit.error
    assert ("ValueError" if error is ValueError else "out of memory") in culprit.error
    assert error.__name__ in caplog.text
    assert SECRET not in culprit.error + caplog.text
    assert engine._core._bisector.max_tokens == 48


@pytest.mark.parametrize("setup", ["none", "overlap"])
def test_steps_shrink_to_what_memory_allows_and_grow_again(build, expected, monkeypatch, setup):
    def out_of_memory(_):
        return torch.OutOfMemoryError("CUDA out of memory.")

    engine = build(setup)
    with monkeypatch.context() as patch:
        break_call(
            patch, engine, STAGES["forward"], lambda step, _: step.state.num_tokens > 3, error=out_of_memory
        )
        assert essence(serve(engine, JOBS)) == expected
    assert engine._core._bisector.max_tokens < 12
    for _ in range(2):
        serve(engine, [job([5], max_tokens=150)])
    assert engine._core._bisector.max_tokens == 48


@pytest.mark.parametrize("number", range(3))
def test_half_written_kv_reaches_neither_the_cache_nor_the_disk(
    build, expected, monkeypatch, tmp_path, number
):
    engine, is_due = build("none", offload={"disk_path": tmp_path}), at_calls(number)

    def spoil_pages(step):
        if not is_due():
            return False
        for chunk in step.chunks:
            pages = chunk.sequence.cache_entry.tables[0].pages[chunk.start // 16 :]
            engine.runner.forward.kv_store.pools[0].pages[pages] = 255
        return True

    assert break_call(monkeypatch, engine, STAGES["advance"], spoil_pages, after=True) == []
    for _ in ("broken", "cached"):
        assert essence(serve(engine, JOBS)) == expected
    engine.connector.flush()
    restarted = build("none", offload={"disk_path": tmp_path})
    assert essence(serve(restarted, JOBS)) == expected
    assert restarted.stats()["tiers"]["disk"]["hits"]


@pytest.mark.parametrize("fails", [at_calls, lambda _: always], ids=["once", "always"])
@pytest.mark.parametrize("call", ["reset", "propose", "observe"])
@pytest.mark.parametrize("method", ["ngram", "eagle"])
def test_a_failing_drafter_fails_nobody(build, expected, monkeypatch, method, call, fails):
    engine = build(method)
    raised = break_call(monkeypatch, engine, ("speculator.drafter", call), fails(1))
    assert essence(serve(engine, JOBS)) == expected
    assert 1 <= len(raised) <= 3


def test_a_draft_model_drafts_again_after_a_fault(build, expected, monkeypatch):
    engine = build("draft")
    raised = break_call(monkeypatch, engine, ("speculator.drafter._forward", "run"), at_calls(0))
    assert essence(serve(engine, JOBS)) == expected
    assert raised
    assert serve(engine, [job([5], max_tokens=90)])[0].usage.accepted_draft_tokens


@pytest.mark.parametrize("name", ["gather", "scatter"])
def test_a_tier_that_always_fails_costs_only_its_hits(build, expected, monkeypatch, name):
    engine = build("none")
    raised = break_call(monkeypatch, engine, ("connector.mover", name), always)
    for salt in "ABA":
        assert essence(serve(engine, JOBS, salt)) == expected
    assert raised


@pytest.mark.parametrize("stage", ["schedule", "forward", "read"])
def test_an_engine_that_serves_nothing_gives_up_and_blames_nobody(build, monkeypatch, stage):
    engine = build("overlap")
    for each in JOBS:
        submit(engine, *each)
    break_call(monkeypatch, engine, STAGES[stage], always)
    outputs = []
    with pytest.raises(EngineFailure, match="fails"):
        outputs.extend(output for _ in range(200) for output in engine.step())
    assert not outputs


def test_a_corrupt_cache_ends_the_engine(build, monkeypatch):
    engine = build("none")
    submit(engine, *JOBS[0])
    engine.scheduler.cache.pools[0].allocate()
    break_call(monkeypatch, engine, STAGES["forward"], always)
    with pytest.raises(EngineFailure, match="corrupt"):
        engine.step()


@pytest.mark.parametrize("stage", [STAGES["forward"], STAGES["restore"], ("speculator.drafter", "observe")])
def test_a_failure_from_below_passes_straight_through(build, monkeypatch, stage):
    engine = build("ngram")
    submit(engine, *JOBS[0])
    break_call(monkeypatch, engine, stage, always, error=EngineFailure)
    with pytest.raises(EngineFailure, match=SECRET):
        engine.step()


def test_a_panic_in_a_library_is_a_fault_like_any_other():
    class Panic(BaseException):
        pass

    def panic():
        raise Panic

    assert catch_fault("A step", panic).kind == "Panic"


@pytest.mark.parametrize("stage", ["report", "take_outputs"])
def test_an_llm_outlives_ctrl_c_between_a_token_and_its_message(tiny_model, monkeypatch, stage):
    llm, params = LLM(tiny_model, device="cpu"), SamplingParams(temperature=0, max_tokens=6)
    expected = llm.generate("the dog", params, progress=False)[0].text
    with monkeypatch.context() as patch:
        break_call(patch, llm._engine, ("_requests", stage), always, error=KeyboardInterrupt)
        with pytest.raises(KeyboardInterrupt):
            llm.generate("the fox", params, progress=False)
    assert llm.generate("the dog", params, progress=False)[0].text == expected
