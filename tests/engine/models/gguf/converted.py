"""Tiny random models of each family as llama.cpp's converter writes them, with the originals' logits.

To write converted.tar.xz again, which takes a checkout of llama.cpp:

    python -m tests.engine.models.gguf.converted PATH/TO/llama.cpp
"""

import json
import sys
import tarfile
import tempfile
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import AutoConfig, AutoModelForCausalLM

from tests.engine.helpers import random_prompt, reference_logits
from tests.engine.models.recent import RECENT
from tests.engine.models.test_families import FAMILIES, LLAMA3_SCALING, LONGROPE
from tests.tiny_models import TEXT_CONFIG, byte_level_tokenizer

ARCHIVE = Path(__file__).with_name("converted.tar.xz")
PROMPT = random_prompt(41)
_LLAMA3 = {"rope_type": "llama3", "original_max_position_embeddings": 64, "rope_theta": 5e5, **LLAMA3_SCALING}
_YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 512, "rope_theta": 1e4}
_GEMMA = {"query_pre_attn_scalar": 32, "tie_word_embeddings": True}
_QWEN = {"linear_value_head_dim": 16, "attention_bias": False, "mlp_only_layers": [], "norm_topk_prob": True}
# GGUF has no place for some of what the other tests turn on, such as Mistral's window.
_CHANGES = {
    "llama": {"rope_parameters": _LLAMA3},
    "llama with fused tensors": {},
    "ministral3": {
        "rope_parameters": _YARN | {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.1}
    },
    "mixtral": {"sliding_window": None},
    "qwen2": {"use_sliding_window": False, "rope_parameters": _YARN},
    "qwen3": {},
    "qwen3_moe": {"mlp_only_layers": [], "norm_topk_prob": True},
    "phi3": LONGROPE,
    "gemma2": _GEMMA,
    "gemma3_text": _GEMMA | {"num_hidden_layers": 6, "layer_types": None},
    "gemma4_text": {},
    "gemma4_text with experts": {},
    "granite": {},
    "granitemoe": {},
    "granitemoehybrid": {"mamba_proj_bias": False, "hidden_size": 64},
    "nemotron_h": {"hybrid_override_pattern": "ME*EM", "mamba_num_heads": 4, "mamba_head_dim": 16},
    "glm4_moe": {},
    "deepseek_v2": {},
    "deepseek_v3": {},
    "glm4_moe_lite": {},
    "gpt_oss": {"rope_parameters": _YARN | {"truncate": False}},
    "lfm2": {"conv_bias": False},
    "qwen3_5_text": _QWEN,
    "qwen3_5_moe_text": _QWEN,
    "qwen3_5_moe_text with fused tensors": _QWEN,
    "qwen3_next": _QWEN,
}
NAMES = list(_CHANGES)


@torch.no_grad()
def save_original(folder, name):
    """Each tensor is a stretch of one short cycle of values, so that the archive is small."""
    kind, known = name.split()[0], FAMILIES | RECENT
    config = TEXT_CONFIG | {"intermediate_size": 96} | known.get(name, known.get(kind, {})) | _CHANGES[name]
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **config | {"dtype": torch.float32}))
    torch.manual_seed(0)
    cycle = (0.2 * torch.randn(1021)).bfloat16().float()
    for key, tensor in model.state_dict().items():
        values = cycle[(torch.arange(tensor.numel()) + torch.randint(len(cycle), ())) % len(cycle)]
        tensor.copy_(values.view(tensor.shape) + ("norm" in key or "scal" in key))
    model.save_pretrained(folder)
    byte_level_tokenizer().save_pretrained(folder)
    # The converter reads configs as they were published, which is not always as transformers now saves them.
    saved = json.loads((folder / "config.json").read_text())
    saved |= {key: config[key] for key in ("layer_types", "num_hidden_layers") if config.get(key)}
    (folder / "config.json").write_text(json.dumps(saved))
    return AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager")


def _convert(folder, target, fuses):
    import conversion
    import gguf

    [architecture] = json.loads((folder / "config.json").read_text())["architectures"]

    class Converter(conversion.get_model_class(architecture)):
        model_arch, no_mtp = conversion.get_model_class(architecture).model_arch, True
        set_vocab = conversion.base.TextModel._set_vocab_gpt2

    # It knows pre-tokenizers by their hashes, and ours is trained on the spot.
    conversion.base.TextModel.get_vocab_base_pre = lambda *_: "gpt-2"
    options = {"fuse_qkv": fuses, "fuse_gate_up_exps": fuses, "eager": True}
    Converter(folder, gguf.LlamaFileType.ALL_F32, target, **options).write()


def main(checkout):
    sys.path[:0] = [checkout, f"{checkout}/gguf-py"]
    with tempfile.TemporaryDirectory() as scratch, tarfile.open(ARCHIVE, "w:xz") as archive:
        logits = {}
        for name in NAMES:
            folder, target = Path(scratch, name), Path(scratch, f"{name}.gguf")
            logits[name] = reference_logits(save_original(folder, name), PROMPT)[-1].clone()
            _convert(folder, target, fuses="fused" in name)
            archive.add(target, target.name)
        save_file(logits, Path(scratch, "logits.safetensors"))
        archive.add(Path(scratch, "logits.safetensors"), "logits.safetensors")


if __name__ == "__main__":
    main(sys.argv[1])
