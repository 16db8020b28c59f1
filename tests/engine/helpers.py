"""Drive an engine, and compare it with transformers."""

import itertools
import random

import torch
from transformers import AutoModelForCausalLM

from radixserve.engine import SamplingParams
from radixserve.engine.distributed.tensor_parallel.leader import start_engine
from radixserve.engine.llm import Completion, Reply, gather
from radixserve.engine.runner.platform import Platform
from radixserve.engine.types.data import TextData, TokenData
from radixserve.engine.types.settings import parse_settings
from radixserve.kernels.backends import create_backend
from tests.engine.device_stand_in import poisoning_capture

_request_ids = map(str, itertools.count())


def make_engine(model, platform=None, **settings):
    """Nested settings are given as dicts. The CPU back end is used unless `platform` says otherwise."""
    return start_engine(parse_settings({"model": str(model), "device": "cpu", **settings}), platform)


def triton_platform(max_batch_tokens=64, kv_dtype="float32", deterministic=True, **options):
    """On a GPU if there is one, and in the interpreter otherwise."""
    from radixserve.kernels.triton.backend import TritonBackend

    device = torch.device("cuda", 0) if torch.cuda.is_available() else torch.device("cpu")
    return Platform(
        TritonBackend(device, torch.float32, deterministic), kv_dtype, max_batch_tokens, **options
    )


def gpu_style_platform(max_batch_tokens=64, dtype="float32"):
    """CPU kernels under a GPU's control flow: padding, replayed graphs and tokens read a step late."""
    backend = create_backend(torch.device("cpu"), getattr(torch, dtype), deterministic=True)
    kv_dtype = "int16" if dtype.startswith("int") else "float16"
    return Platform(backend, kv_dtype, max_batch_tokens, overlap=True, capture=poisoning_capture(backend))


def random_prompt(length, seed=0, vocab_size=400):
    generator = random.Random(seed)
    return [generator.randrange(3, vocab_size) for _ in range(length)]


def submit(engine, prompt, params, cache_salt=None):
    """A prompt is text, token ids or a list of Data. Returns the request's id and its empty completion."""
    if isinstance(prompt, str):
        prompt = [TextData(prompt)]
    elif isinstance(prompt[0], int):
        prompt = [TokenData(prompt)]
    request = engine.prepare(next(_request_ids), prompt, params, cache_salt)
    engine.add(request)
    return request.request_id, Completion(request.prompt_ids, [Reply() for _ in range(params.n)])


def drain(engine, completions, seconds=0.0):
    while engine.has_work:
        for output in engine.step(seconds):
            gather(completions[output.request_id], output)
    engine.scheduler.cache.check_integrity()


def run(engine, jobs, cache_salt=None):
    """Run (prompt, params) pairs together, and check that they leave no page locked."""
    completions = dict(submit(engine, prompt, params, cache_salt) for prompt, params in jobs)
    drain(engine, completions)
    assert [completion.error for completion in completions.values()] == [None] * len(jobs)
    kv = engine.stats()["kv"]
    assert kv["free_pages"] + kv["cached_pages"] == kv["total_pages"]
    return list(completions.values())


def generate(engine, prompt, cache_salt=None, **params):
    params = {"temperature": 0, "max_tokens": 12, **params}
    return run(engine, [(prompt, SamplingParams(**params))], cache_salt)[0]


def replies(completions):
    return [completion.choices for completion in completions]


def record_logits(engine):
    """Returns a list that fills with every row of logits that the engine computes from now on."""
    model, rows = engine.runner.forward.model, []
    compute = type(model).logits

    def logits(hidden):
        result = compute(model, hidden)
        rows.extend(result.cpu().clone())
        return result

    model.logits = logits
    engine.runner._whole_passes = None  # their logits never come back to Python
    return rows


def load_reference(model):
    return AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32, attn_implementation="eager")


@torch.no_grad()
def reference_logits(reference, token_ids):
    return reference(torch.tensor([token_ids])).logits[0]


def assert_logits_match(engine, reference, prompt, tolerance, num_new=4):
    """The logits behind each generated token are transformers' for the same text."""
    rows = record_logits(engine)
    completion = generate(engine, prompt, max_tokens=num_new, ignore_eos=True)
    expected = reference_logits(reference, completion.prompt_token_ids + completion.token_ids[:-1])
    torch.testing.assert_close(torch.stack(rows), expected[-num_new:], atol=tolerance, rtol=0)
    return completion
