"""Under random settings, arrivals and cancels, each request gets what it gets alone on a plain engine."""

import functools
import random
from dataclasses import replace

import pytest

from radixserve.engine import Draft, Grammar, SamplingParams
from radixserve.engine.llm import Completion, Reply, gather
from radixserve.engine.types.data import TokenData
from tests.engine.helpers import gpu_style_platform, make_engine, random_prompt, run
from tests.engine.speculation.heads import formats
from tests.engine.speculation.test_methods import Oracle
from tests.tiny_models import save_tiny_model

SEEDS = range(7)
METHODS = ["none", "ngram", "lookahead", "draft", "eagle", "oracle", "oracle with KV"]
CONTEXT = 192
MAX_STEPS = 20_000
WORDS = Grammar("regex", r"((The|the|th)e? (quick|qui|lazy) brown [a-z]{1,3}umps over ?){1,4}")
RECORD = {"type": "object", "properties": {"name": {"enum": ["fox", "forest"]}, "items": {"type": "integer"}}}
FEATURES = [
    {"temperature": 0},
    {"top_k": 3},
    {"n": 2},
    {"n": 5},
    {"logprobs": 2},
    {"prompt_logprobs": 1},
    {"stop": ["e ", "th", "ps ov"]},
    {"logit_bias": {2: 4.0}},
    {"logit_bias": {7: 9, 8: 9}},
    {"frequency_penalty": 0.5, "bad_words": ["the"]},
    {"grammar": WORDS},
    {"grammar": Grammar("json_schema", {**RECORD, "required": ["name", "items"]})},
    {"pin_seconds": 600},
]


def random_job(generator):
    """Prompts branch off a few stems, often at the edge of a page."""
    stem = random_prompt(generator.choice([1, 15, 16, 17, 33, 64, 100, 150]), seed=generator.randrange(2))
    prompt = stem + random_prompt(generator.choice([0, 0, 1, 16, 30]), seed=2 + generator.randrange(3))
    options = {"max_tokens": generator.choice([0, 1, 2, 20, 20, 40, 90]), "seed": generator.randrange(3)}
    for feature in generator.sample(FEATURES, generator.randrange(4)):
        options |= feature
    return prompt, SamplingParams(**options)


def with_guess(generator, params, expected):
    token_ids = [token if generator.random() < 0.9 else 2 for token in expected.token_ids]
    guesses = [{"draft": Draft(token_ids)}, {"prediction": expected.text[1:]}, *[{}] * 6]
    return replace(params, **generator.choice(guesses))


def random_settings(generator, folder):
    settings = {
        "max_model_len": CONTEXT,
        "kv_cache_tokens": generator.choice([CONTEXT, 256, 512]),
        "page_size": generator.choice([16, 16, 32]),
        "max_batch_tokens": generator.choice([7, 32, 64, 256]),
        "max_running": generator.choice([2, 6, 256]),
        "pinning": {"share": generator.choice([0.25, 1])},
    }
    if generator.random() < 0.4:
        settings["platform"] = gpu_style_platform(settings["max_batch_tokens"])
    tiers = [{"host_bytes": generator.choice([30_000, 10**7])}, {"disk_path": folder / "kv"}]
    return settings | generator.choice([{}, {"prefix_cache": False}, *({"offload": each} for each in tiers)])


@pytest.fixture(scope="module", params=["llama", "gemma2", "mistral"])
def model(request, tmp_path_factory):
    """Windows in no layer, in every other one and in all. Gives the folder, and jobs with their replies."""
    windows = {} if request.param == "llama" else {"head_dim": 16, "sliding_window": 9}
    folder = save_tiny_model(tmp_path_factory.mktemp(request.param), request.param, **windows)
    plain = make_engine(folder, max_model_len=CONTEXT, prefix_cache=False)

    @functools.cache
    def solved_job(number):
        job = random_job(random.Random(number))
        return *job, run(plain, [job])[0]

    return folder, solved_job


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_crowd_changes_no_reply_and_leaks_nothing(model, tmp_path, monkeypatch, caplog, seed):
    (folder, solved_job), method = model, METHODS[seed % len(METHODS)]
    generator = random.Random(f"{folder.name} {seed}")
    jobs = [solved_job(generator.randrange(80)) for _ in range(14)]
    speculative = {"method": method, "adaptive": False}
    if method in ("draft", "eagle"):
        speculative["model"] = folder if method == "draft" else formats.save(tmp_path, *formats.eagle1())
    elif method.startswith("oracle"):

        def create_oracle(_settings, _source, target, *_):
            oracle = Oracle([expected for _, _, expected in jobs])
            oracle.attention_specs = tuple(target.attention_specs[-1:]) if "KV" in method else ()
            return oracle

        monkeypatch.setattr("radixserve.engine.core.loading.create_drafter", create_oracle)
        speculative["method"] = "none"
    engine = make_engine(folder, speculative=speculative, **random_settings(generator, tmp_path))

    arrivals, live = list(jobs), {}
    for _ in range(MAX_STEPS):
        while arrivals and generator.random() < 0.3:
            prompt, params, expected = arrivals.pop()
            params = replace(with_guess(generator, params, expected), priority=generator.choice([0, 0, 1]))
            salt, tenant = generator.choice([(None, ""), (None, ""), ("salt", ""), (None, "a"), (None, "b")])
            request = engine.prepare(str(len(arrivals)), [TokenData(prompt)], params, salt, tenant)
            engine.add(request)
            live[request.request_id] = Completion(prompt, [Reply() for _ in range(params.n)]), expected
        if live and generator.random() < 0.01:
            engine.cancel(request_id := generator.choice(list(live)))
            del live[request_id]
        for output in engine.step():
            assert output.error is None
            completion, expected = live[output.request_id]
            gather(completion, output)
            if output.usage:
                assert completion.choices == expected.choices
                assert completion.prompt_logprobs == expected.prompt_logprobs
                assert completion.usage.completion_tokens == expected.usage.completion_tokens
                del live[output.request_id]
        engine.scheduler.cache.check_integrity()
        if not arrivals and not live:
            break

    assert not live
    assert not [
        record for record in caplog.records if record.levelname == "ERROR"
    ]  # no fault was papered over
    assert not engine.has_work
    assert not any(pool.num_locked for pool in engine.scheduler.cache.pools)
    free_slots = engine.scheduler._free_slots
    assert sorted(free_slots) == list(range(engine.runner.forward.kv_store.num_slots))
