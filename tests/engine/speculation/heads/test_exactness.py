"""Heads whose drafts are really accepted change no reply, not even in a logprob's last bit."""

import pytest

from tests.engine.device_stand_in import watch_device
from tests.engine.helpers import gpu_style_platform, make_engine, run
from tests.engine.test_determinism import JOBS, everything
from tests.engine.training.helpers import METHODS, predictable_model, trained_head


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    return everything(run(make_engine(predictable_model(tmp_path_factory)), JOBS))


def speculating_engine(tmp_path_factory, method, platform=None, **settings):
    model = predictable_model(tmp_path_factory)
    speculative = {"method": method, "model": trained_head(model, method)[0], "adaptive": False}
    return make_engine(model, platform, speculative=speculative, **settings)


def assert_exact(engine, plain):
    completions = run(engine, JOBS)
    assert everything(completions) == plain
    assert sum(completion.usage.accepted_draft_tokens for completion in completions) > 20
    return completions


@pytest.mark.parametrize("method", METHODS)
def test_in_a_mixed_batch_and_then_from_the_cache(tmp_path_factory, plain, method):
    engine = speculating_engine(tmp_path_factory, method)
    assert_exact(engine, plain)
    assert assert_exact(engine, plain)[0].usage.cached_tokens == len(JOBS[0][0]) - 1


@pytest.mark.parametrize("method", METHODS)
def test_with_preemption(tmp_path_factory, plain, method):
    engine = speculating_engine(tmp_path_factory, method, kv_cache_tokens=192, max_batch_tokens=32)
    assert_exact(engine, plain)
    assert engine.stats()["preemptions"] > 0


@pytest.mark.parametrize("method", METHODS)
def test_with_padding_and_graphs(tmp_path_factory, plain, method):
    engine = speculating_engine(tmp_path_factory, method, gpu_style_platform())
    with watch_device() as log:
        assert_exact(engine, plain)
    assert engine.speculator.drafter.graphs
    assert [each for each in log.syncs if "speculation" in each] == []
