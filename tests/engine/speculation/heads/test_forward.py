"""Every guess that a head makes inside the engine is the one that its paper gives for the same text."""

import pytest
import torch

from radixserve.engine import SamplingParams
from radixserve.engine.speculation.heads import loading
from tests.engine.helpers import load_reference, make_engine, random_prompt, run, triton_platform
from tests.engine.speculation.heads import formats
from tests.tiny_models import save_tiny_model

CHOICES = [[0], [1], [2], [0, 0], [0, 1], [1, 0], [0, 0, 0], [1, 0, 0]]
CASES = [
    ("medusa", {}, "medusa_lm_head.pt"),
    ("medusa", {"num_blocks": 2, "prefix": "medusa_head.", "medusa_choices": CHOICES}, "pytorch_model.bin"),
    ("medusa", {"own_output": False, "medusa_choices": CHOICES}, "medusa_lm_head.safetensors"),
    ("redrafter", {}, "model.safetensors"),
    ("redrafter", {"rnn": False, "exit_dim": 48}, "model.safetensors"),
    ("eagle1", {}, "pytorch_model.bin"),
    ("eagle1", {"eagle_choices": CHOICES}, "model.safetensors"),
    ("eagle3", {}, "pytorch_model.bin"),
    ("eagle3", {"eagle_aux_hidden_state_layer_ids": [5, 0, 5]}, "model.safetensors"),
]


@pytest.fixture(scope="module")
def deep_model(tmp_path_factory):
    """Deep enough for EAGLE-3's three layers to differ."""
    return save_tiny_model(tmp_path_factory.mktemp("deep"), num_hidden_layers=8)


@pytest.fixture(autouse=True)
def unrounded_weights(monkeypatch):
    monkeypatch.setattr(loading, "CPU_QUANTIZATION", None)


def record_guesses(head):
    """Returns a list that fills with (text, drafted path, guesses) for every node that the head expands."""
    records, texts, root_states, start = [], [], head._root_states, head._start

    def note_texts(choices):
        texts[:] = [tuple(choice.token_ids) for choice in choices]
        return root_states(choices)

    def recording_start(*roots):
        expand, nodes = start(*roots), [(text, []) for text in texts]

        def recording_expand(level, count):
            if level.depth:
                pairs = zip(level.inherit(torch.arange(len(nodes))), level.token_ids.tolist(), strict=True)
                nodes[:] = [(nodes[row][0], [*nodes[row][1], token_id]) for row, token_id in pairs]
            probabilities, token_ids = expand(level, count)
            for node, *guesses in zip(nodes, token_ids.tolist(), probabilities.tolist(), strict=True):
                records.append((*node, list(zip(*guesses, strict=True))))
            return probabilities, token_ids

        return recording_expand

    head._root_states, head._start, head.graphs = note_texts, recording_start, None
    return records


@torch.no_grad()
def assert_guesses_match(records, reference):
    for text, path, guesses in records:
        expected = reference(text, path).softmax(0)
        token_ids, probabilities = zip(*guesses, strict=True)
        allowed = 2e-3 if len(path) < 4 else 2e-2  # a random head magnifies rounding at each level
        for wanted in (expected[list(token_ids)], expected.topk(len(guesses)).values):
            torch.testing.assert_close(torch.tensor(probabilities), wanted, atol=allowed, rtol=0)
    assert max(len(path) for _, path, _ in records) >= 2


@pytest.mark.parametrize(("kind", "options", "file_name"), CASES)
def test_in_a_batch_with_chunks_forks_and_cache_hits(deep_model, tmp_path, kind, options, file_name):
    config, tensors = getattr(formats, kind)(**options)
    speculative = {"method": kind.rstrip("13"), "adaptive": False, "max_nodes": 11}
    speculative["model"] = formats.save(tmp_path, config, tensors, file_name)
    engine = make_engine(deep_model, speculative=speculative, kv_dtype="float32", max_batch_tokens=24)
    records = record_guesses(engine.speculator.drafter)
    shared = random_prompt(29)
    run(engine, [([*shared, 7], SamplingParams(max_tokens=4, temperature=0))])
    jobs = [(shared + [8 + i] * (1 + i), SamplingParams(max_tokens=5, seed=i, n=1 + i)) for i in range(2)]
    assert run(engine, jobs)[0].usage.cached_tokens >= len(shared) - 1
    reference = formats.Reference(load_reference(deep_model), config, tensors)
    assert_guesses_match(records, getattr(reference, kind))


@pytest.mark.parametrize("prefix", ["layers.0", "model.layers.0"])
def test_eagle3_under_other_names_and_with_a_tap_after_the_last_layer(deep_model, tmp_path, prefix):
    config, tensors = formats.eagle3(eagle_aux_hidden_state_layer_ids=[2, 5, 8])
    renamed = {name.replace("midlayer", prefix): tensor for name, tensor in tensors.items()}
    speculative = {"method": "eagle", "model": formats.save(tmp_path, config, renamed), "adaptive": False}
    engine = make_engine(deep_model, speculative=speculative, kv_dtype="float32")
    records = record_guesses(engine.speculator.drafter)
    run(engine, [(random_prompt(9), SamplingParams(max_tokens=4, temperature=0))])
    target = load_reference(deep_model)
    target.model.norm = torch.nn.Identity()  # so that the last of its hidden states is the layer's own output
    assert_guesses_match(records, formats.Reference(target, config, tensors).eagle3)


def test_eagle_goes_on_from_accepted_drafts_and_from_steps_without_any(deep_model, tmp_path):
    config, tensors = formats.eagle3()
    speculative = {"method": "eagle", "model": formats.save(tmp_path, config, tensors), "adaptive": False}
    engine = make_engine(deep_model, speculative=speculative, kv_dtype="float32")
    records = record_guesses(engine.speculator.drafter)
    job = (random_prompt(9), SamplingParams(max_tokens=14, temperature=0, ignore_eos=True))
    (first,) = run(engine, [job])
    predicted = SamplingParams(max_tokens=14, temperature=0, ignore_eos=True, prediction=first.text)
    (second,) = run(engine, [(job[0], predicted)], cache_salt="another")
    assert second.usage.accepted_draft_tokens > 0
    records.clear()
    longer = job[0] + second.token_ids + [5]
    (third,) = run(engine, [(longer, SamplingParams(max_tokens=4, temperature=0))], cache_salt="another")
    assert third.usage.cached_tokens > len(job[0]) + 10
    assert_guesses_match(records, formats.Reference(load_reference(deep_model), config, tensors).eagle3)


@pytest.mark.parametrize("kind", ["medusa", "redrafter", "eagle1"])
@pytest.mark.slow_in_interpreter(but=["eagle1"])
def test_on_the_triton_kernels(tiny_model, tmp_path, kind):
    config, tensors = getattr(formats, kind)()
    speculative = {"method": kind.rstrip("1"), "adaptive": False, "max_nodes": 5}
    speculative["model"] = formats.save(tmp_path, config, tensors)
    engine = make_engine(tiny_model, triton_platform(), speculative=speculative)
    records = record_guesses(engine.speculator.drafter)
    job = (random_prompt(5), SamplingParams(max_tokens=3, temperature=0))
    assert run(engine, [job])[0].token_ids == run(make_engine(tiny_model), [job])[0].token_ids
    assert_guesses_match(
        records, getattr(formats.Reference(load_reference(tiny_model), config, tensors), kind)
    )
