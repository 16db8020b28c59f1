"""Has release 0.1.0 write an archive, drafters and a disk cache. README.md says how to run it."""

import contextlib
import itertools
import json
import shutil
import sys
import tempfile
import time
from pathlib import Path
from unittest import mock

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

from radixserve.engine import LLM
from radixserve.handler.cli import main
from tests.compatibility import released
from tests.compatibility.released import RELEASE

METHODS = ["medusa", "redrafter", "eagle"]
CACHES = {
    "default": {"model": "llama", "settings": {}},
    "sliding-window": {"model": "gemma3", "settings": {}},
    "experts": {"model": "granitemoe", "settings": {}},
    "int8": {"model": "llama", "settings": {"quantization": "int8"}},
    "int4": {"model": "llama", "settings": {"quantization": "int4"}},
    "int8-kv": {"model": "llama", "settings": {"kv_dtype": "int8"}},
    "eagle": {"model": "llama", "settings": {"speculative.method": "eagle"}},
}
SHAPE = {
    "vocab_size": 264,
    "hidden_size": 32,
    "intermediate_size": 32,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "max_position_embeddings": 2048,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
TEMPLATE = (
    "{% for message in messages %}{{ message.role }}: {{ message.content }}{{ eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% endif %}"
)


def save_model(folder, model_type, scales, **config):
    """Random weights, and a token for each byte."""
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **SHAPE, **config))
    for name, parameter in model.named_parameters():
        parameter.data += torch.randn_like(parameter) * scales.get(name.split(".")[-2], 0.2)
    model.bfloat16().save_pretrained(folder)
    pieces = ["<pad>", "<s>", "</s>", *sorted(pre_tokenizers.ByteLevel.alphabet())]
    tokenizer = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, []))
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=TEMPLATE, **special).save_pretrained(
        folder
    )


def radixserve(*arguments):
    with mock.patch.object(sys, "argv", ["radixserve", *map(str, arguments)]):
        try:
            main()
        except SystemExit as end:
            if end.code:
                raise


def write_drafter(method):
    # A second passes at each reading of the clock, so that any machine takes the same steps.
    with mock.patch("radixserve.engine.training.budget.monotonic", itertools.count().__next__):
        radixserve("train-drafter", "llama", "--method", method, "--out", method, "--minutes", 4)
    shutil.copytree(method, RELEASE / "drafters" / method, ignore=shutil.ignore_patterns("training"))
    return released.drafted_replies(LLM("llama", speculative=released.drafter_settings(method)))


def write_cache(name, case):
    settings = released.cache_settings(case, RELEASE / "disk-caches" / name)
    computed = released.scored_reply(LLM(case["model"], **settings))
    time.sleep(1)  # a thread writes the files
    restored = released.scored_reply(LLM(case["model"], **settings))
    assert restored["cached_tokens"] > computed["cached_tokens"] == 0
    assert restored | {"cached_tokens": 0} == computed
    return {**case, "reply": restored}


def write_all():
    # Attention is weak enough for a head to learn something, and strong enough for wrong KV to show.
    save_model("llama", "llama", {"embed_tokens": 1.0, "o_proj": 0.06, "down_proj": 0.05, "lm_head": 0.6})
    layer_types = ["sliding_attention", "full_attention"]
    save_model(
        "gemma3", "gemma3_text", {}, layer_types=layer_types, sliding_window=24, query_pre_attn_scalar=16
    )
    shutil.copytree("gemma3", RELEASE / "gemma3")
    save_model("granitemoe", "granitemoe", {}, num_local_experts=3, num_experts_per_tok=2)
    shutil.copytree("granitemoe", RELEASE / "granitemoe")
    drafters = {method: write_drafter(method) for method in METHODS}
    caches = {name: write_cache(name, case) for name, case in CACHES.items()}
    Path("warm.jsonl").write_text(json.dumps({"prompt": released.WARM_PROMPT}) + "\n")
    radixserve(
        *("archive", "llama", "--name", "tiny", "--export-path", RELEASE),
        *("--set", "speculative.method=eagle", "--set", "speculative.model=eagle"),
        *("--set", "speculative.adaptive=false", "--set", "pinning.warm_prompts=warm.jsonl"),
    )
    for name, content in {"drafters": drafters, "disk-caches": caches}.items():
        lines = ",\n".join(f"{json.dumps(key)}: {json.dumps(value)}" for key, value in content.items())
        (RELEASE / f"{name}.json").write_text(f"{{\n{lines}\n}}\n")


if __name__ == "__main__":
    for folder in ("gemma3", "granitemoe", "drafters", "disk-caches"):
        shutil.rmtree(RELEASE / folder, ignore_errors=True)
    with tempfile.TemporaryDirectory() as scratch, contextlib.chdir(scratch):
        write_all()
