import json
import math

import pytest

from radixserve.engine import SamplingParams, StartupError
from radixserve.engine.cache.pins import Pins
from radixserve.engine.types.data import TokenData
from tests.engine.cache.fake_device import make_cache
from tests.engine.helpers import generate, make_engine, random_prompt

PROMPT = random_prompt(60)


@pytest.fixture
def engine(tiny_model):
    return make_engine(tiny_model, kv_cache_tokens=256)  # the quota is 4 of its 16 pages


def churn(engine):
    for seed in range(1, 6):
        generate(engine, random_prompt(100, seed))


def test_a_pin_outlasts_eviction_until_its_time_is_up(engine):
    now = [0.0]
    engine.pins._clock = lambda: now[0]
    for seconds in (100, 5):  # a second pin neither counts twice nor shortens the first
        assert generate(engine, PROMPT, pin_seconds=seconds).usage.pinned_tokens == 60
    now[0] = 99
    churn(engine)
    assert engine.stats()["kv"]["pinned_pages"] == 4
    assert generate(engine, PROMPT).usage.cached_tokens == 59
    now[0] = 101
    assert engine.stats()["kv"]["pinned_pages"] == 0
    churn(engine)
    assert generate(engine, PROMPT).usage.cached_tokens == 0


def test_a_pin_beyond_the_quota_is_reported_and_the_request_served(engine):
    generate(engine, PROMPT, pin_seconds=100)
    completion = generate(engine, random_prompt(20, seed=1), pin_seconds=100)
    assert (completion.usage.pinned_tokens, len(completion.token_ids)) == (0, 12)


def test_a_pin_gives_way_to_a_request_that_needs_the_whole_pool(engine):
    generate(engine, PROMPT, pin_seconds=100)
    assert len(generate(engine, random_prompt(200, seed=1), max_tokens=56, ignore_eos=True).token_ids) == 56
    assert (engine.stats()["kv"]["pinned_pages"], engine.stats()["preemptions"]) == (0, 0)


@pytest.mark.parametrize(("seconds", "expected"), [(100, [4, 4, 0]), (math.inf, [0, 0, 0])])
def test_a_tenant_takes_its_equal_part_of_a_used_up_quota_but_not_from_the_operator(seconds, expected):
    cache = make_cache(16)
    pins = Pins(cache, share=0.25)

    def pin(salt, seconds, tenant):
        entry = cache.match_prefix(salt, [])
        cache.reserve(entry, 0, 4)
        cache.cache_tokens(entry, [7] * 4)
        cache.free(entry)
        return pins.pin(salt, [7] * 4, seconds, tenant)

    assert [pin(salt, seconds, "first") for salt in range(5)] == [4, 4, 4, 4, 0]
    assert [pin(salt, 100, "second") for salt in range(5, 8)] == expected
    assert (pin(8, 100, "first"), pins.num_pages) == (0, 4)
    cache.check_integrity()


@pytest.mark.parametrize(("num_committed", "num_pages_left"), [(0, 0), (4, 1)])
def test_a_pin_that_a_failed_step_cut_short_is_recounted_and_can_be_renewed(num_committed, num_pages_left):
    cache, keys = make_cache(16), [7] * 8
    pins = Pins(cache, share=0.25)

    def compute_and_pin():
        entry = cache.match_prefix(0, keys)
        cache.reserve(entry, entry.length, max(entry.length, num_committed))
        cache.commit_step()
        cache.reserve(entry, max(entry.length, num_committed), 8)
        cache.cache_tokens(entry, keys[entry.length :])
        return pins.pin(0, keys, 100)

    assert compute_and_pin() == 8
    cache.abandon_step()
    assert pins.num_pages == num_pages_left
    assert (compute_and_pin(), pins.num_pages) == (8, 2)
    cache.check_integrity()


def test_a_new_pin_reads_no_other_pins_pages(monkeypatch):
    cache, read = make_cache(400), []
    pins, pages_of = Pins(cache, share=1), cache.pages_of
    monkeypatch.setattr(cache, "pages_of", lambda entry: read.append(entry) or pages_of(entry))
    for last in range(50):
        keys = [*[7] * 40, 100 + last]
        entry = cache.match_prefix(0, keys)
        cache.reserve(entry, entry.length, 41)
        cache.cache_tokens(entry, keys[entry.length :])
        cache.free(entry)
        assert pins.pin(0, keys, 100) == 41
    assert (pins.num_pages, len(read)) == (10 + 50, 50)


def test_a_warm_prompt_belongs_to_the_tenant_that_it_names(tiny_model, tmp_path):
    (tmp_path / "warm.jsonl").write_text(json.dumps({"prompt": PROMPT, "tenant": "shop"}))
    engine = make_engine(tiny_model, kv_cache_tokens=256, pinning={"warm_prompts": tmp_path / "warm.jsonl"})
    for tenant, expected in (("shop", 59), ("bank", 0), ("", 0)):
        engine.add(engine.prepare("a", [TokenData(PROMPT)], SamplingParams(max_tokens=1), tenant=tenant))
        assert engine.step()[-1].usage.cached_tokens == expected


def test_listed_prompts_are_warm_and_pinned_from_the_start(tiny_model, tmp_path):
    system = {"role": "system", "content": "The quick brown fox jumps over the lazy dog."}
    lines = [json.dumps({"prompt": PROMPT, "cache_salt": "A"}), "", json.dumps({"messages": [system]})]
    (tmp_path / "warm.jsonl").write_text("\r\n".join(lines), encoding="utf-8-sig")
    pinning = {"warm_prompts": tmp_path / "warm.jsonl", "share": 0.5}
    engine = make_engine(tiny_model, kv_cache_tokens=256, pinning=pinning)
    churn(engine)
    assert generate(engine, PROMPT, "A").usage.cached_tokens == 59
    chat = engine.tokenizer.render_chat([system, {"role": "user", "content": "Hi"}])
    assert generate(engine, chat).usage.cached_tokens > 10

    (tmp_path / "warm.jsonl").write_text('{"prompt": "fine"}\n{"prompt": [9999]}')
    with pytest.raises(StartupError, match=r"warm\.jsonl, line 2: prompt: token ids"):
        make_engine(tiny_model, pinning=pinning)
