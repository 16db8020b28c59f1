"""EAGLE's one decoder layer (Li et al., 2024 and 2025), with what comes before and after it."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import LlamaConfig

from radixserve.engine.models.decoder import Decoder
from radixserve.engine.models.families.llama import Llama
from radixserve.engine.models.tensors import Tensors
from radixserve.engine.speculation.heads.checkpoint import HeadCheckpoint
from radixserve.engine.speculation.heads.layers import Guesses, Layer, LayerLoader, Readout
from radixserve.kernels import blocks
from radixserve.kernels.blocks import Residual, pack
from radixserve.kernels.interface import Batch, LayerCache

_TAPS_KEY = "eagle_aux_hidden_state_layer_ids"


def default_taps(num_layers: int) -> list[int]:
    """The layers whose inputs EAGLE-3 reads. In a model of under seven layers, some may coincide."""
    return sorted(min(max(layer, 0), num_layers - 1) for layer in (2, num_layers // 2, num_layers - 3))


class EagleNetwork:
    """At each position, it takes a state and the next token, and gives the next state."""

    def __init__(self, load: LayerLoader, target: Decoder, context_length: int) -> None:
        checkpoint, self._backend = load.checkpoint, load.backend
        checkpoint.tensors = {name.removeprefix("model."): each for name, each in checkpoint.tensors.items()}
        prefix = "midlayer" if "midlayer.hidden_norm.weight" in checkpoint else "layers.0"
        self._is_third = f"{prefix}.hidden_norm.weight" in checkpoint
        self._target_size, vocab_size = target.config.pretrained.hidden_size, target.config.vocab_size
        has_own_width = self._is_third and checkpoint.config.get("target_hidden_size")
        checkpoint.expect("target_hidden_size" if has_own_width else "hidden_size", self._target_size)
        checkpoint.expect("vocab_size", vocab_size)
        size, config = checkpoint.size("hidden_size"), _llama_config(checkpoint)
        norm = partial(load.norm, size=size, eps=config.rms_norm_eps)

        self._embed: Layer = target.embed
        if "embed_tokens.weight" in checkpoint.tensors or size != self._target_size:
            table = self._backend.pack_matrix(checkpoint.take("embed_tokens.weight", vocab_size, size))
            self._embed = partial(self._backend.embed, table=table)

        self.tapped_layers: tuple[int, ...] = ()
        if self._is_third:
            self._fuse = self._load_fusion(load, target.num_layers, size)
            self._embedding_norm = norm(f"{prefix}.input_layernorm")
            self._state_norm = norm(f"{prefix}.hidden_norm")
            self._final_norm = norm("norm")
            self._readout = _load_draft_vocabulary(load, vocab_size, size)
        else:
            self._fuse = load.linear("fc", size, 2 * size)
            self._readout = Readout(target.logits)

        tensors, family = Tensors(checkpoint).at(prefix), Llama(config)
        (self.spec,) = family.layer_specs(context_length, self._backend.device)
        attention = tensors.at("self_attn").attention(
            self.spec, size, inputs=2 * size if self._is_third else size
        )
        mlp = Residual(family.norm(tensors, "post_attention_layernorm"), family.feed_forward(tensors, 0))
        self._layer = pack(blocks.Layer(Residual(None, attention), mlp), self._backend, load.quantization)
        checkpoint.check_all_taken(unused=("t2d", "d2t", "inv_freq"))

    def bind(self, caches: Sequence[LayerCache]) -> None:
        self._stack = blocks.stack(self._backend, [self._layer], caches)

    def read_target(self, hidden: Tensor) -> Tensor:
        """The states to start from, given the target's final states with their taps."""
        return self._fuse(hidden[:, self._target_size :]) if self._is_third else hidden

    def advance(self, states: Tensor, token_ids: Tensor, batch: Batch, rows: Tensor | None = None) -> Tensor:
        """Write every position's KV, and give the next states of `rows`, or of all. Overwrites `states`."""
        embeddings = self._embed(token_ids)
        if not self._is_third:
            return self._stack(self._fuse(torch.cat([embeddings, states], dim=1)), batch, rows)
        normed = torch.cat([self._embedding_norm(embeddings), self._state_norm(states)], dim=1)
        return self._stack(states, batch, rows, normed)

    def guess(self, states: Tensor, count: int) -> Guesses:
        return self._readout.guess(self._final_norm(states) if self._is_third else states, count)

    def _load_fusion(self, load: LayerLoader, num_layers: int, size: int) -> Callable[[Tensor], Tensor]:
        """The target gives each tap once and in order, so the matrix's columns are arranged to match."""
        taps = _read_taps(load.checkpoint, num_layers)
        self.tapped_layers = tuple(sorted(set(taps)))
        fusion = Tensors(load.checkpoint).projection(["fc"], [size], len(taps) * self._target_size)
        columns = fusion.parts[0].unflatten(1, (len(taps), -1))
        merged = [columns[:, torch.tensor(taps) == layer].sum(1) for layer in self.tapped_layers]
        return load.pack(replace(fusion, parts=(torch.cat(merged, dim=1),)))


def _llama_config(checkpoint: HeadCheckpoint) -> Any:
    """The layer is Llama's whatever the target's family is."""
    fields = dict(checkpoint.config)
    if fields.get("hidden_act", "silu") != "silu":
        checkpoint.refuse(f"its hidden_act is {fields['hidden_act']!r}, not silu")
    if fields.get("norm_before_residual"):
        checkpoint.refuse("norm_before_residual is not supported")
    num_heads = checkpoint.size("num_attention_heads")
    if num_heads % checkpoint.size("num_key_value_heads", num_heads):
        checkpoint.refuse("its num_attention_heads is not a multiple of its num_key_value_heads")
    wanted = ("hidden_size", "num_attention_heads", "num_key_value_heads", "head_dim", "rms_norm_eps")
    wanted_for_rope = ("rope_theta", "rope_scaling", "rope_parameters", "max_position_embeddings")
    sizes: dict[str, Any] = {
        "num_hidden_layers": 1,
        "intermediate_size": checkpoint.size("intermediate_size"),
    }
    try:
        return LlamaConfig(
            **sizes, **{key: fields[key] for key in (*wanted, *wanted_for_rope) if fields.get(key)}
        )
    except Exception as error:  # transformers' validators share no base class
        checkpoint.refuse(f"its config.json is not a Llama layer's: {error}")


def _read_taps(checkpoint: HeadCheckpoint, num_layers: int) -> list[int]:
    """The layers whose inputs are read."""
    match checkpoint.config:
        case {"eagle_aux_hidden_state_layer_ids": [_, *_] as listed}:
            offset = 0
        case {"eagle_config": {"eagle_aux_hidden_state_layer_ids": [_, *_] as listed}}:
            # Some trainers count outputs here. Like SGLang, tell them by the first: [1, ...] for [2, ...].
            offset = int(listed[0] in (0, 1))
        case _:
            return default_taps(num_layers)
    if not all(type(layer) is int and 0 <= layer + offset <= num_layers for layer in listed):
        checkpoint.refuse(f"its {_TAPS_KEY} are {listed}, and the target has {num_layers} layers")
    return [layer + offset for layer in listed]


def _load_draft_vocabulary(load: LayerLoader, vocab_size: int, size: int) -> Readout:
    checkpoint = load.checkpoint
    count = checkpoint.size("draft_vocab_size", vocab_size)
    token_ids = torch.arange(count)
    if count != vocab_size:
        token_ids += checkpoint.take("d2t", count, integers=True)
    if token_ids.min() < 0 or token_ids.max() >= vocab_size:
        checkpoint.refuse(f"its d2t leads outside the target's {vocab_size} tokens")
    return load.readout(checkpoint.take("lm_head.weight", count, size), token_ids.tolist())
