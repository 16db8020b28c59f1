"""EAGLE-3's layer, in training. Deeper drafts read its own states, as they will in use."""

from collections.abc import Sequence
from math import gcd

import torch
from torch import Tensor
from torch.nn.functional import pad, rms_norm, silu

from radixserve.engine.training.examples import DEPTH, Examples, Span
from radixserve.engine.training.optimizer import Dense
from radixserve.engine.training.student import Export, Student, regress, whiten
from radixserve.engine.training.teacher import Target

_NORM_EPS = 1e-6
# So large that three quarters of a head hardly turn, and can match content at any distance.
_ROPE_THETA = 1e10
_MAX_KV_HEADS = 16
_MATCH_SCORE = 12.0  # of the key that a head starts out looking for


class EagleStudent(Student):
    def __init__(self, target: Target) -> None:
        super().__init__(target)
        size = self.size
        self._head_dim = gcd(size, 64 if size >= 256 else 16)
        self._num_heads = size // self._head_dim
        self._num_kv_heads = max(n for n in range(1, _MAX_KV_HEADS + 1) if self._num_heads % n == 0)
        kv_size = self._num_kv_heads * self._head_dim
        self.fusion = Dense(3 * size, size)
        self.query = Dense(2 * size, size, scale=0.05)
        self.key, self.value = Dense(2 * size, kv_size, scale=0.05), Dense(2 * size, kv_size, scale=0.05)
        self.attention_output = Dense(size, size)
        self.gate, self.up = Dense(size, 2 * size), Dense(size, 2 * size)
        self.down = Dense(2 * size, size, scale=0.2)
        self.to_state = Dense(size, size)

    def features(self, examples: Examples) -> list[Tensor]:
        features = []
        attention = _Attention(examples, self._head_dim)
        states = self.fusion(examples.taps)
        for depth in range(DEPTH):
            states, attended = self._attend(examples, attention, states, depth)
            states = states + self.attention_output(attended)
            normed = _norm(states)
            states = states + self.down(silu(self.gate(normed)) * self.up(normed))
            features.append(_norm(states))
        return features

    def output(self, depth: int) -> Dense:
        return self.to_state

    def export(self, token_ids: Sequence[int]) -> Export:
        config = {
            "architectures": ["LlamaForCausalLMEagle3"],
            "model_type": "llama",
            "vocab_size": self.vocab_size,
            "draft_vocab_size": len(token_ids),
            "hidden_size": self.size,
            "intermediate_size": 2 * self.size,
            "hidden_act": "silu",
            "num_hidden_layers": 1,
            "num_attention_heads": self._num_heads,
            "num_key_value_heads": self._num_kv_heads,
            "rms_norm_eps": _NORM_EPS,
            "rope_theta": _ROPE_THETA,
            "tie_word_embeddings": False,
        }
        layers = {
            "fc": self.fusion,
            "midlayer.self_attn.q_proj": self.query,
            "midlayer.self_attn.k_proj": self.key,
            "midlayer.self_attn.v_proj": self.value,
            "midlayer.self_attn.o_proj": self.attention_output,
            "midlayer.mlp.gate_proj": self.gate,
            "midlayer.mlp.up_proj": self.up,
            "midlayer.mlp.down_proj": self.down,
        }
        norms = (
            "midlayer.input_layernorm",
            "midlayer.hidden_norm",
            "midlayer.post_attention_layernorm",
            "norm",
        )
        tensors = {f"{name}.weight": layer.weight.data for name, layer in layers.items()}
        tensors |= {f"{name}.weight": torch.ones(self.size) for name in norms}
        listed = torch.tensor(token_ids)
        return config, tensors | {
            "lm_head.weight": self._output_rows(0, token_ids),
            "d2t": listed - torch.arange(len(listed)),
            "t2d": torch.isin(torch.arange(self.vocab_size), listed),
        }

    def _attend(
        self, examples: Examples, attention: "_Attention", states: Tensor, depth: int
    ) -> tuple[Tensor, Tensor]:
        """The roots' states and what they attend to. At depth 0 every row has a state, and gives a key."""
        roots = examples.roots_at(depth)
        states = states[: len(roots)] if depth else states
        token_ids = examples.next_ids[roots + depth] if depth else examples.next_ids
        inputs = torch.cat([_norm(self.target.embeddings[token_ids]), _norm(states)], dim=1)
        keys, values = self.key(inputs), self.value(inputs)
        if not depth:
            states, inputs = states.index_select(0, roots), inputs.index_select(0, roots)
        return states, attention.run(self.query(inputs), keys, values, depth)

    def _initialize_layers(self, examples: Examples) -> None:
        """Wire by hand the two kinds of head that take longest to learn.

        The residual stream lacks the newest token, so most heads attend to their own position and fetch it.
        The others find where the last two tokens stood before, and fetch the token that followed there.
        """
        size, head_dim, roots = self.size, self._head_dim, examples.roots
        embeddings = _norm(self.target.embeddings[examples.next_ids])
        components = whiten(embeddings[roots])[1:]
        newest, older = head_dim // 2, head_dim // 4  # how much of a key stands for each of the two tokens
        code = _random_rows(newest, components[: size // 2])
        # A state ends with the codes of the tokens at its own position and the one before.
        context = examples.final[roots] @ whiten(examples.final[roots])[: size - newest - older].T
        wanted = [context, embeddings[roots - 1] @ code.T, embeddings[roots - 2] @ code[:older].T]
        self.fusion.assign(regress(examples.taps[roots], torch.cat(wanted, dim=1)))
        states = self.fusion(examples.taps)

        identity = torch.eye(size, device=code.device)
        codes = pad(identity[-newest - older :], (size, 0))
        copy_query = _on_slow_dimensions(torch.cat([pad(code, (0, size)), codes[:older]]), head_dim)
        copy_key = _on_slow_dimensions(codes, head_dim)
        num_copying = self._num_kv_heads // 3
        num_fetching = self._num_kv_heads - num_copying
        whitened = torch.block_diag(components, identity)
        own = [_random_rows(head_dim, whitened) for _ in range(num_fetching)]
        gain = (_MATCH_SCORE / head_dim**0.5) ** 0.5
        queries = torch.stack(own + [1.3 * copy_query] * num_copying) * gain
        self.query.weight.data += queries.repeat_interleave(self._num_heads // self._num_kv_heads, 0).flatten(
            0, 1
        )
        self.key.weight.data += torch.cat(own + [1.3 * copy_key] * num_copying) * gain
        values = pad(components, (0, size, 0, 1))
        self.value.weight.data += torch.cat(
            [values[: num_fetching * head_dim], values[: num_copying * head_dim]]
        )

        _, attended = self._attend(examples, _Attention(examples, head_dim), states, 0)
        self.attention_output.assign(2 * regress(attended, states[roots + 1]))


class _Attention:
    """A root's draft sees its reply's rows up to the root, and then its own earlier steps."""

    def __init__(self, examples: Examples, head_dim: int) -> None:
        self._examples = examples
        self._head_dim = head_dim
        device = examples.roots.device
        self._positions = torch.cat([torch.arange(s.stop - s.start, device=device) for s in examples.spans])
        self._frequencies = _ROPE_THETA ** -(torch.arange(0, head_dim, 2, device=device) / head_dim)
        self._kv: list[list[tuple[Tensor, Tensor]]] = []  # by depth and reply, as [heads, rows, head_dim]

    def run(self, queries: Tensor, keys: Tensor, values: Tensor, depth: int) -> Tensor:
        spans = self._examples.spans_at(depth)
        positions = self._positions[self._examples.roots_at(depth)] + depth
        group = queries.shape[1] // keys.shape[1]
        queries = self._rotate(queries * self._head_dim**-0.5, positions)
        keys = self._rotate(keys, positions if depth else self._positions)
        values = values.unflatten(1, (-1, self._head_dim)).transpose(0, 1)
        if group > 1:
            keys, values = keys.repeat_interleave(group, 0), values.repeat_interleave(group, 0)
        counts = [span.num_roots for span in spans]
        key_counts = counts if depth else [span.stop - span.start for span in spans]
        self._kv.append(list(zip(keys.split(key_counts, 1), values.split(key_counts, 1), strict=True)))
        results = map(self._attend, range(len(spans)), spans, queries.split(counts, 1))
        return torch.cat(list(results))

    def _attend(self, index: int, span: Span, queries: Tensor) -> Tensor:
        (keys, values), *drafted = (by_reply[index] for by_reply in self._kv)
        num_rows = keys.shape[1]
        mask = queries.new_full((span.num_roots, num_rows), -torch.inf).triu(span.first_root - span.start + 1)
        own_scores = [(queries * key).sum(2, keepdim=True) for key, _ in drafted]
        weights = torch.cat([torch.baddbmm(mask, queries, keys.mT), *own_scores], dim=2).softmax(2)
        text_weights, *own_weights = weights.split([num_rows] + [1] * len(drafted), dim=2)
        result: Tensor = text_weights @ values
        for weight, (_, value) in zip(own_weights, drafted, strict=True):
            result = result + weight * value
        return result.transpose(0, 1).flatten(1)

    def _rotate(self, x: Tensor, positions: Tensor) -> Tensor:
        angles = torch.outer(positions.float(), self._frequencies)
        first, second = x.unflatten(1, (-1, self._head_dim)).transpose(0, 1).chunk(2, dim=2)
        cosines, sines = angles.cos(), angles.sin()
        return torch.cat([first * cosines - second * sines, second * cosines + first * sines], dim=2)


def _norm(x: Tensor) -> Tensor:
    return rms_norm(x, x.shape[-1:], eps=_NORM_EPS)


def _random_rows(count: int, basis: Tensor) -> Tensor:
    mixing: Tensor = torch.linalg.qr(torch.randn(len(basis), count)).Q.T.to(basis)
    return mixing @ basis


def _on_slow_dimensions(rows: Tensor, head_dim: int) -> Tensor:
    """Spread rows over a head's two halves, leaving out the start of each, which RoPE turns fastest."""
    return torch.cat([pad(half, (0, 0, head_dim // 2 - len(half), 0)) for half in rows.chunk(2)])
