"""EAGLE's one decoder layer (Li et al., 2024 and 2025), in the pieces that its drafter runs."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad, silu
from transformers import LlamaConfig

from radixserve.engine.models.decoder import Decoder
from radixserve.engine.models.rope import rope_table
from radixserve.engine.speculation.heads.checkpoint import HeadCheckpoint
from radixserve.engine.speculation.heads.layers import Guesses, Layer, LayerLoader, Readout
from radixserve.kernels.interface import AttentionSpec, Batch, LayerCache

_TAPS_KEY = "eagle_aux_hidden_state_layer_ids"


def default_taps(num_layers: int) -> list[int]:
    """The layers whose inputs EAGLE-3 reads. In a model of under seven layers, some may coincide."""
    return sorted(min(max(layer, 0), num_layers - 1) for layer in (2, num_layers // 2, num_layers - 3))


class EagleNetwork:
    """At each position, it takes a state and the next token, and gives the next state."""

    def __init__(self, load: LayerLoader, target: Decoder, context_length: int) -> None:
        checkpoint, self._backend = load.checkpoint, load.backend
        self._is_third = "midlayer.hidden_norm.weight" in checkpoint.tensors
        self._target_size, vocab_size = target.config.pretrained.hidden_size, target.config.vocab_size
        has_own_width = self._is_third and checkpoint.config.get("target_hidden_size")
        checkpoint.expect("target_hidden_size" if has_own_width else "hidden_size", self._target_size)
        checkpoint.expect("vocab_size", vocab_size)
        size, mlp_size = checkpoint.size("hidden_size"), checkpoint.size("intermediate_size")
        config = _llama_config(checkpoint)
        norm = partial(load.norm, size=size, eps=config.rms_norm_eps)

        self._embed: Layer = target.embed
        if "embed_tokens.weight" in checkpoint.tensors or size != self._target_size:
            table = self._backend.pack_matrix(checkpoint.take("embed_tokens.weight", vocab_size, size))
            self._embed = partial(self._backend.embed, table=table)

        self.tapped_layers: tuple[int, ...] = ()
        layer = "midlayer" if self._is_third else "layers.0"
        if self._is_third:
            self._fuse = self._load_fusion(load, len(target.attention_specs), size)
            self._embedding_norm = norm(f"{layer}.input_layernorm")
            self._state_norm = norm(f"{layer}.hidden_norm")
            self._final_norm = norm("norm")
            self._readout = _load_draft_vocabulary(load, vocab_size, size)
        else:
            self._fuse = load.linear("fc", size, 2 * size)
            self._readout = Readout(target.logits, range(vocab_size))

        head_dim = config.head_dim
        rope = rope_table(config, "full_attention", head_dim, context_length).to(self._backend.device)
        self.spec = AttentionSpec(
            config.num_attention_heads, config.num_key_value_heads, head_dim, head_dim**-0.5, rope
        )
        # The back ends store KV only as they attend, and this is the least attention there is.
        self._storing_spec = replace(self.spec, num_heads=self.spec.num_kv_heads, window=1)
        queries, keys = self.spec.num_heads * head_dim, self.spec.num_kv_heads * head_dim
        sizes = {"q_proj": queries, "k_proj": keys, "v_proj": keys}
        weight, bias = load.read(
            {f"{layer}.self_attn.{name}": count for name, count in sizes.items()},
            2 * size if self._is_third else size,
        )
        self._qkv = load.pack(weight, bias)
        self._kv = load.pack(weight[queries:], None if bias is None else bias[queries:])
        self._output = load.linear(f"{layer}.self_attn.o_proj", size, queries)
        self._mlp_norm = norm(f"{layer}.post_attention_layernorm")
        gate_and_up = {f"{layer}.mlp.gate_proj": mlp_size, f"{layer}.mlp.up_proj": mlp_size}
        self._gate_and_up = load.pack(*load.read(gate_and_up, size))
        self._down = load.linear(f"{layer}.mlp.down_proj", size, mlp_size)
        checkpoint.check_all_taken(unused=("t2d", "d2t", "inv_freq"))

    def read_target(self, hidden: Tensor) -> Tensor:
        """The states to start from, given the target's final states with their taps."""
        return self._fuse(hidden[:, self._target_size :]) if self._is_third else hidden

    def store(self, states: Tensor, token_ids: Tensor, cache: LayerCache, batch: Batch) -> None:
        """Write the positions' KV, and compute nothing else."""
        kv = self._kv(self._enter(states, token_ids)[1])
        self._backend.attend(pad(kv, (kv.shape[1] // 2, 0)), self._storing_spec, cache, batch)

    def attend(
        self, states: Tensor, token_ids: Tensor, cache: LayerCache, batch: Batch
    ) -> tuple[Tensor, Tensor]:
        """Write the positions' KV, and give the residual stream and attention's result for `finish`."""
        residual, inputs = self._enter(states, token_ids)
        return residual, self._backend.attend(self._qkv(inputs), self.spec, cache, batch)

    def finish(self, residual: Tensor, attended: Tensor) -> Tensor:
        residual = self._output(attended).add_(residual)
        gate, up = self._gate_and_up(self._mlp_norm(residual)).chunk(2, dim=1)
        return self._down(silu(gate).mul_(up)).add_(residual)

    def guess(self, states: Tensor, count: int) -> list[Guesses]:
        return self._readout.guess(self._final_norm(states) if self._is_third else states, count)

    def _enter(self, states: Tensor, token_ids: Tensor) -> tuple[Tensor, Tensor]:
        """The residual stream, and attention's input."""
        embeddings = self._embed(token_ids)
        if self._is_third:
            return states, torch.cat([self._embedding_norm(embeddings), self._state_norm(states)], dim=1)
        fused = self._fuse(torch.cat([embeddings, states], dim=1))
        return fused, fused

    def _load_fusion(self, load: LayerLoader, num_layers: int, size: int) -> Callable[[Tensor], Tensor]:
        """The target gives each tap once and in order, so the matrix's columns are arranged to match."""
        taps = _read_taps(load.checkpoint, num_layers)
        self.tapped_layers = tuple(sorted(set(taps)))
        weight, bias = load.read({"fc": size}, len(taps) * self._target_size)
        blocks = weight.unflatten(1, (len(taps), -1))
        merged = [blocks[:, torch.tensor(taps) == layer].sum(1) for layer in self.tapped_layers]
        return load.pack(torch.cat(merged, dim=1), bias)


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
    try:
        return LlamaConfig(**{key: fields[key] for key in (*wanted, *wanted_for_rope) if fields.get(key)})
    except Exception as error:  # transformers' validators share no base class
        checkpoint.refuse(f"its config.json is not a Llama layer's: {error}")


def _read_taps(checkpoint: HeadCheckpoint, num_layers: int) -> list[int]:
    # vLLM's field names the layers whose inputs are read, and SGLang's those whose outputs are.
    match checkpoint.config:
        case {"eagle_aux_hidden_state_layer_ids": [_, *_] as listed}:
            offset = 0
        case {"eagle_config": {"eagle_aux_hidden_state_layer_ids": [_, *_] as listed}}:
            offset = 1
        case _:
            return default_taps(num_layers)
    if not all(type(layer) is int and 0 <= layer + offset < num_layers for layer in listed):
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
