"""Under random settings, arrivals and cancels, each request gets what it gets alone on a plain engine.

`make fuzz` runs far more draws than the other tests do. A new kind of cache joins with a line in MODELS.
"""

import functools
import math
import os
import random
from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import pytest

from radixserve.engine import Draft, Grammar, SamplingParams
from radixserve.engine.distributed.replicas.routed_request import RoutedRequest
from radixserve.engine.kv_transfer.remote import KVTransfer
from radixserve.engine.llm import Completion, Reply, gather
from radixserve.engine.runner import runner
from radixserve.engine.types.data import TokenData
from tests.engine.helpers import gpu_style_platform, make_engine, random_prompt, run
from tests.engine.models.recent import HYBRIDS
from tests.engine.speculation.heads import formats
from tests.engine.speculation.test_methods import Oracle
from tests.tiny_models import save_tiny_model

NUM_DRAWS = int(os.environ.get("FUZZ_DRAWS", 49))
NUM_REQUESTS = int(os.environ.get("FUZZ_REQUESTS", 60))  # in each draw
NUM_JOBS = NUM_REQUESTS  # different ones, for each model
MODELS = {
    "full attention": ("llama", {}),
    "windows in every other layer": ("gemma2", {"head_dim": 16, "sliding_window": 9}),
    "windows in all layers": ("mistral", {"head_dim": 16, "sliding_window": 9}),
    "recurrent states": ("qwen3_5_moe_text", HYBRIDS["qwen3_5_moe_text"]),
    "states of one page": ("lfm2", HYBRIDS["lfm2"]),
    "int16": ("gemma2", {"head_dim": 16, "sliding_window": 9}),
    "int8": ("llama", {}),
}
PRECISIONS = {name: {"dtype": "float32"} for name in MODELS} | {
    "int16": {"dtype": "int16"},
    "int8": {"dtype": "int8", "quantization": "int8"},
}
METHODS = ["none", "ngram", "lookahead", "draft", "eagle", "oracle", "oracle with KV"]
CONTEXT = 192
REPLY_LENGTHS = [0, 1, 2, 4, 4, 4, 8, 8, 20, 20, 40, 90]
MAX_STEPS_PER_REQUEST = 1500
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
    {"repetition_penalty": 1.3, "presence_penalty": 0.4},
    {"grammar": WORDS},
    {"grammar": Grammar("json_schema", {**RECORD, "required": ["name", "items"]})},
    {"pin_seconds": 600},
]


def random_job(generator):
    """Prompts branch off a few stems, often at the edge of a page."""
    stem = random_prompt(
        generator.choice([1, 15, 16, 17, 33, 64, 100, 128, 150]), seed=generator.randrange(4)
    )
    prompt = stem + random_prompt(generator.choice([0, 0, 1, 16, 30]), seed=4 + generator.randrange(3))
    options = {"max_tokens": generator.choice(REPLY_LENGTHS), "seed": generator.randrange(3)}
    for feature in generator.sample(FEATURES, generator.randrange(4)):
        options |= feature
    return prompt, SamplingParams(**options)


def with_guess(generator, params, expected):
    token_ids = [token if generator.random() < 0.9 else 2 for token in expected.token_ids]
    guesses = [{"draft": Draft(token_ids)}, {"prediction": expected.text[1:]}, *[{}] * 6]
    return replace(params, **generator.choice(guesses))


def random_settings(generator, folder, precision):
    settings = {
        **precision,
        "max_model_len": CONTEXT,
        "kv_cache_tokens": generator.choice([CONTEXT, 256, 512]),
        "page_size": generator.choice([16, 16, 32, 64]),
        "max_batch_tokens": generator.choice([7, 32, 64, 256]),
        "max_running": generator.choice([2, 6, 256]),
        "pinning": {"share": generator.choice([0.25, 1])},
    }
    if generator.random() < 0.4:
        settings["platform"] = gpu_style_platform(settings["max_batch_tokens"], precision["dtype"])
    host, disk = {"host_bytes": generator.choice([30_000, 10**7, 10**7])}, {"disk_path": folder / "kv"}
    if generator.random() < 0.1:
        return settings | {"prefix_cache": False}
    offload = generator.choice([{}, host, host, disk, host | disk])
    return settings | {"offload": offload, "prefill_replicas": generator.choice([0, 0, 1])}


@pytest.fixture(scope="module")
def solved_job(tmp_path_factory):
    """Gives a model's folder and one of its jobs, with the reply that the job gets alone."""

    @functools.cache
    def plain_engine(name):
        model_type, config = MODELS[name]
        folder = save_tiny_model(tmp_path_factory.mktemp(model_type), model_type, **config)
        settings = {"max_model_len": CONTEXT, "prefix_cache": False, "kv_cache_tokens": 2048}
        return folder, make_engine(folder, **PRECISIONS[name], **settings)

    @functools.cache
    def solve(name, number):
        (folder, plain), job = plain_engine(name), random_job(random.Random(number))
        return folder, (*job, run(plain, [job])[0])

    return solve


@pytest.fixture(scope="module")
def totals():
    yield (counts := Counter())
    print(f"\n{dict(counts)}")


def speculative_settings(method, folder, expected, tmp_path, monkeypatch):
    if method in ("draft", "eagle"):
        model = folder if method == "draft" else formats.save(tmp_path, *formats.eagle1())
        return {"method": method, "adaptive": False, "model": model}
    if method.startswith("oracle"):

        def create_oracle(_settings, _source, target, *_):
            oracle = Oracle(expected)
            oracle.mixer_specs = tuple(s for s in target.mixer_specs if hasattr(s, "window"))[-1:] * (
                "KV" in method
            )
            return oracle

        monkeypatch.setattr("radixserve.engine.core.loading.create_drafter", create_oracle)
        method = "none"
    return {"method": method, "adaptive": False}


def prefill_elsewhere(prefiller, decoder, request):
    """What the dispatcher has two replicas do, before the decoding one is given the request."""
    sender, receiver = (KVTransfer(each.scheduler.cache, each.connector) for each in (prefiller, decoder))
    head = RoutedRequest(request, decoder.settings.page_size).cut_head(decoder.builder)
    if head and (missing := receiver.find_missing(head)):
        prefiller.add(head)
        while prefiller.has_work:
            prefiller.step()
            prefiller.scheduler.cache.check_integrity()
        receiver.inbox.hold(request.request_id, receiver.unpack(head, sender.pack(head, missing)()))


@pytest.mark.parametrize("draw", range(NUM_DRAWS))
def test_a_random_crowd_changes_no_reply_and_leaks_nothing(
    solved_job, totals, tmp_path, monkeypatch, caplog, draw
):
    generator = random.Random(draw)
    model, method = list(MODELS)[draw // len(METHODS) % len(MODELS)], METHODS[draw % len(METHODS)]
    folders, jobs = zip(
        *(solved_job(model, generator.randrange(NUM_JOBS)) for _ in range(NUM_REQUESTS)), strict=True
    )
    settings = random_settings(generator, tmp_path, PRECISIONS[model])
    settings["speculative"] = speculative_settings(
        method, folders[0], [expected for _, _, expected in jobs], tmp_path, monkeypatch
    )
    settings["speculative"]["max_nodes"] = generator.choice([1, 3, 3, None])
    engine = make_engine(folders[0], **settings)
    prefiller = make_engine(folders[0], **settings) if settings.get("prefill_replicas") else None
    crowd_size = generator.choice([1, 4, 14, 14])
    owners = [(None, ""), *generator.choice([[], [(None, ""), ("salt", ""), (None, "a"), (None, "b")]])]
    clock = functools.partial(random.Random(draw).choice, [0] * 9 + [math.inf])  # some steps run out of time
    monkeypatch.setattr(runner, "time", SimpleNamespace(perf_counter=clock))

    arrivals, live = list(jobs), {}
    for _ in range(MAX_STEPS_PER_REQUEST * NUM_REQUESTS):
        while arrivals and len(live) < crowd_size and generator.random() < 0.5:
            prompt, params, expected = arrivals.pop()
            params = replace(with_guess(generator, params, expected), priority=generator.choice([0, 0, 1]))
            request = engine.prepare(
                str(len(arrivals)), [TokenData(prompt)], params, *generator.choice(owners)
            )
            if prefiller and generator.random() < 0.5:
                prefill_elsewhere(prefiller, engine, request)
            engine.add(request)
            live[request.request_id] = Completion(prompt, [Reply() for _ in range(params.n)]), expected
        if live and generator.random() < 0.003:
            engine.cancel(request_id := generator.choice(list(live)))
            engine.connector.inbox.release(request_id)
            del live[request_id]
            totals["cancelled"] += 1
        for output in engine.step(generator.choice([0, 10])):
            assert output.error is None
            engine.connector.inbox.release(output.request_id)
            completion, expected = live[output.request_id]
            gather(completion, output)
            if output.usage:
                assert completion.choices == expected.choices
                assert completion.prompt_logprobs == expected.prompt_logprobs
                assert completion.usage.completion_tokens == expected.usage.completion_tokens
                del live[output.request_id]
                totals["compared"] += 1
        engine.scheduler.cache.check_integrity()
        pinned_pages = {
            page for entry in engine.scheduler.cache.pinned for page in engine.scheduler.cache.pages_of(entry)
        }
        assert engine.pins.num_pages == len(pinned_pages - {None})
        if not arrivals and not live:
            break

    assert not arrivals
    assert not live
    assert not [each for each in caplog.records if each.levelname == "ERROR"]  # no fault was papered over
    assert not engine.has_work
    assert not any(pool.num_locked for pool in engine.scheduler.cache.pools)
    assert sorted(engine.scheduler._free_slots) == list(range(engine.runner.forward.kv_store.num_slots))
    totals["preemptions"] += engine.scheduler.num_preemptions
    totals["restored pages"] += sum(
        each.counts["hits"] for each in (*engine.connector.tiers, engine.connector.inbox)
    )
