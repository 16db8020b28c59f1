"""Engines with random weights in the shapes of real models."""

from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, decoders
from tokenizers.models import BPE
from torch import Tensor
from transformers import AutoConfig, PreTrainedTokenizerFast

from radixserve.engine.core.engine import Engine
from radixserve.engine.models.weights import Shapes
from radixserve.engine.runner.platform import Platform
from radixserve.engine.types.settings import Settings
from radixserve.kernels.triton.backend import TritonBackend

from .plan import EXPERTS, LARGE, SMALL
from .rig import Rig

_FIELDS = (
    "vocab_size",
    "hidden_size",
    "intermediate_size",
    "num_hidden_layers",
    "num_attention_heads",
    "num_key_value_heads",
    "head_dim",
)
_SHAPES = {
    SMALL: (151936, 1024, 3072, 28, 16, 8, 128),
    LARGE: (128256, 4096, 14336, 32, 32, 8, 128),
    EXPERTS: (151936, 2048, 6144, 48, 32, 4, 128),
}
_TINY_SHAPE = (64, 32, 32, 1, 1, 1, 16)
_FAMILIES = {SMALL: "qwen3", LARGE: "llama", EXPERTS: "qwen3_moe"}
_EXPERTS = {"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
_TINY_EXPERTS = dict(zip(_EXPERTS, (2, 1, 32), strict=True))
_CONTEXT_LENGTH = 4096
_WEIGHT_DEVIATION = 0.02  # transformers' own


def model_config(rig: Rig, name: str) -> Any:
    return AutoConfig.for_model(
        _FAMILIES[name],
        **dict(zip(_FIELDS, _TINY_SHAPE if rig.tiny else _SHAPES[name], strict=True)),
        **((_TINY_EXPERTS if rig.tiny else _EXPERTS) if name == EXPERTS else {}),
        tie_word_embeddings=name == SMALL,
        max_position_embeddings=_CONTEXT_LENGTH,
        dtype=rig.dtype_name,
    )


class RandomWeights:
    """Made on the device, where 8 billion take under a second. There are no biases."""

    def __init__(self, rig: Rig, has_head: bool) -> None:
        self._rig = rig
        self._has_head = has_head

    def __contains__(self, name: str) -> bool:
        return self._has_head if name == "lm_head.weight" else name.endswith(".weight")

    def read(self, shapes: Shapes) -> dict[str, Tensor]:
        return {
            name: self._rig.random(*shape).mul_(_WEIGHT_DEVIATION).add_(1 if len(shape) == 1 else 0)
            for name, shape in shapes.items()
        }


def build_engine(rig: Rig, name: str, **changes: Any) -> Engine:
    """On a GPU it starts as a server's does, self-check included."""
    config, platform = model_config(rig, name), None
    settings = Settings(
        model=str(_model_folder(rig.scratch / name, config)),
        device=str(rig.device),
        kv_cache_tokens=_CONTEXT_LENGTH if rig.tiny else None,
        **changes,
    )
    if rig.tiny:
        backend = TritonBackend(rig.device, rig.dtype, settings.deterministic)
        kv_dtype = rig.dtype_name if settings.kv_dtype == "auto" else settings.kv_dtype
        platform = Platform(backend, kv_dtype, 64, overlap=True, capture=lambda forward: forward)
    torch.manual_seed(0)
    return Engine(settings, platform, RandomWeights(rig, has_head=not config.tie_word_embeddings))


def _model_folder(folder: Path, config: Any) -> Path:
    if not (folder / "config.json").exists():
        # Every token has some text, so that detokenizing costs what it does for a real model.
        tokenizer = Tokenizer(BPE({f"t{index}": index for index in range(config.vocab_size)}, []))
        tokenizer.decoder = decoders.ByteLevel()
        PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained(folder)
        config.save_pretrained(folder)
    return folder
