"""The head that a checkpoint carries. Its layer is one of transformers' own, under the published names."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from radixserve.engine import SamplingParams, StartupError
from tests.engine.helpers import gpu_style_platform, load_reference, make_engine, random_prompt, run
from tests.engine.models.recent import RECENT
from tests.engine.models.test_families import EXPERT_FAMILIES
from tests.engine.speculation.heads.test_forward import assert_guesses_match, record_guesses
from tests.engine.test_determinism import JOBS, everything
from tests.tiny_models import save_tiny_model

MTP = {"method": "mtp", "adaptive": False}
# The names of the layer, the fusion and the norms of the embedding, the state and the result.
QWEN = "mtp.layers.0", "mtp.fc", "mtp.pre_fc_norm_embedding", "mtp.pre_fc_norm_hidden", "mtp.norm"
DEEPSEEK = [f"model.layers.2{name}" for name in ("", ".eh_proj", ".enorm", ".hnorm", ".shared_head.norm")]


def save_with_head(folder, family):
    """Returns the head's logits after a text and a drafted path."""
    config, is_qwen = (RECENT | EXPERT_FAMILIES)[family], "qwen" in family
    one_layer = {"layer_types": ["full_attention"]} if is_qwen else {"first_k_dense_replace": 0}
    donor = save_tiny_model(folder / "donor", family, seed=1, **config | one_layer | {"num_hidden_layers": 1})
    save_tiny_model(folder, family, **config)
    target, head = load_reference(folder), load_reference(donor).model
    (layer, *names), theirs = QWEN if is_qwen else DEEPSEEK, load_file(donor / "model.safetensors")
    fusion, *norms = torch.randn(64, 128).mul(0.1).bfloat16(), *torch.rand(2, 64).add(0.5).bfloat16()
    tensors = {
        name.replace("model.layers.0", layer): each for name, each in theirs.items() if "layers" in name
    }
    others = zip(names, [fusion, *norms, theirs["model.norm.weight"]], strict=True)
    tensors |= {f"{name}.weight": each.clone() for name, each in others}
    save_file(load_file(folder / "model.safetensors") | tensors, folder / "model.safetensors")

    def logits(text, path):
        states, token_ids = target.model(torch.tensor([text[:-1]])).last_hidden_state[0], [*text[1:], *path]
        while len(states) <= len(token_ids):
            parts = target.model.embed_tokens(torch.tensor(token_ids[: len(states)])), states
            normed = [
                torch.rms_norm(x, [64], norm.float() + is_qwen, 1e-6)
                for x, norm in zip(parts, norms, strict=True)
            ]
            inputs = torch.cat(normed, 1) @ fusion.float().T
            states = torch.cat([states, head(inputs_embeds=inputs[None]).last_hidden_state[0, -1:]])
        return target.lm_head(states[-1])

    return logits


@pytest.mark.parametrize("family", ["qwen3_5_moe_text", "deepseek_v3", "glm4_moe"])
def test_its_guesses_are_the_references(tmp_path, family, monkeypatch):
    monkeypatch.setattr("radixserve.engine.speculation.heads.loading.CPU_QUANTIZATION", None)
    reference = save_with_head(tmp_path, family)
    engine = make_engine(tmp_path, speculative=MTP, kv_dtype="float32", max_batch_tokens=16)
    records = record_guesses(engine.speculator.drafter)
    run(engine, [(random_prompt(21), SamplingParams(max_tokens=5, temperature=0))])
    assert_guesses_match(records, reference)


@pytest.mark.parametrize("family", ["qwen3_5_text", "deepseek_v3"])
def test_it_changes_no_reply_and_keeps_the_cache(tmp_path, family):
    save_with_head(tmp_path, family)
    expected = everything(run(make_engine(tmp_path), JOBS))
    engine = make_engine(tmp_path, gpu_style_platform(), speculative=MTP)
    assert everything(run(engine, JOBS)) == expected
    assert everything(again := run(engine, JOBS)) == expected
    assert again[0].usage.cached_tokens >= len(JOBS[0][0]) - 2
    assert again[0].usage.rejected_draft_tokens > 0


def test_a_checkpoint_without_one_says_so(tiny_model):
    with pytest.raises(StartupError, match="carries no MTP head"):
        make_engine(tiny_model, speculative=MTP)
