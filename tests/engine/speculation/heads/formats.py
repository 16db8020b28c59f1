"""Random heads in the public formats, and each method as its paper states it, in plain torch."""

import json

import torch
from safetensors.torch import save_file
from torch.nn.functional import linear, rms_norm, scaled_dot_product_attention, silu

from tests.tiny_models import VOCAB_SIZE

SIZE, MLP_SIZE, HEADS, KV_HEADS = 64, 80, 4, 1
HEAD_DIM = SIZE // HEADS


def _random(shapes):
    """Outputs come out large, so that a head is sure enough of itself for its trees to grow deep."""
    generator = torch.Generator().manual_seed(0)
    tensors = {}
    for name, shape in shapes.items():
        scale = 0.3 if len(shape) == 1 else (6 if shape[0] > 2 * SIZE else 1.5) * shape[1] ** -0.5
        tensors[name] = torch.randn(shape, generator=generator) * scale + ("norm" in name)
    return tensors


def _blocks(prefix, count, size):
    shapes = {f"{prefix}.{i}.linear.weight": (size, size) for i in range(count)}
    return shapes | {f"{prefix}.{i}.linear.bias": (size,) for i in range(count)}


def medusa(num_blocks=1, own_output=True, prefix="", **config):
    shapes = {}
    for head in range(3):
        shapes |= _blocks(f"{prefix}{head}", num_blocks, SIZE)
        if own_output:
            shapes[f"{prefix}{head}.{num_blocks}.weight"] = (VOCAB_SIZE, SIZE)
    return {"medusa_num_heads": 2, "medusa_num_layers": num_blocks, **config}, _random(shapes)


def redrafter(rnn=True, exit_dim=2 * SIZE):
    shapes = _blocks("lm_head", 2, exit_dim) | {"lm_head.2.weight": (VOCAB_SIZE, exit_dim)}
    if rnn:
        shapes |= {"rnn_u.weight": (SIZE, SIZE), "rnn_u.bias": (SIZE,), "rnn_w.weight": (SIZE, SIZE)}
    if exit_dim != 2 * SIZE:
        shapes |= {"input_proj.weight": (exit_dim, 2 * SIZE), "input_proj.bias": (exit_dim,)}
    config = {"vocab_size": VOCAB_SIZE, "hidden_size": SIZE, "exit_dim": exit_dim, "num_draft_layers": 2}
    return config | {"rnn": rnn}, _random(shapes)


def _layer(prefix, inputs):
    shapes = {
        "self_attn.q_proj": (SIZE, inputs),
        "self_attn.k_proj": (KV_HEADS * HEAD_DIM, inputs),
        "self_attn.v_proj": (KV_HEADS * HEAD_DIM, inputs),
        "self_attn.o_proj": (SIZE, SIZE),
        "mlp.gate_proj": (MLP_SIZE, SIZE),
        "mlp.up_proj": (MLP_SIZE, SIZE),
        "mlp.down_proj": (SIZE, MLP_SIZE),
        "post_attention_layernorm": (SIZE,),
    }
    config = {
        "vocab_size": VOCAB_SIZE,
        "hidden_size": SIZE,
        "intermediate_size": MLP_SIZE,
        "num_attention_heads": HEADS,
        "num_key_value_heads": KV_HEADS,
        "rms_norm_eps": 1e-5,
        "rope_theta": 500.0,
    }
    return config, {f"{prefix}.{name}.weight": shape for name, shape in shapes.items()}


def eagle1(**options):
    config, shapes = _layer("layers.0", SIZE)
    shapes |= {"embed_tokens.weight": (VOCAB_SIZE, SIZE), "fc.weight": (SIZE, 2 * SIZE), "fc.bias": (SIZE,)}
    for name in "qkv":
        shapes[f"layers.0.self_attn.{name}_proj.bias"] = shapes[f"layers.0.self_attn.{name}_proj.weight"][:1]
    return config | options, _random(shapes)


def eagle3(**options):
    config, shapes = _layer("midlayer", 2 * SIZE)
    norms = ("midlayer.input_layernorm", "midlayer.hidden_norm", "norm")
    shapes |= {"fc.weight": (SIZE, 3 * SIZE), "lm_head.weight": (VOCAB_SIZE // 2, SIZE)}
    tensors = _random(shapes | {f"{name}.weight": (SIZE,) for name in norms})
    tensors |= {"d2t": torch.arange(VOCAB_SIZE // 2) + 1, "t2d": torch.arange(VOCAB_SIZE) % 2 == 1}
    return config | {"draft_vocab_size": VOCAB_SIZE // 2, **options}, tensors


def save(folder, config, tensors, file_name="model.safetensors"):
    (folder / "config.json").write_text(json.dumps(config))
    (save_file if file_name.endswith(".safetensors") else torch.save)(tensors, folder / file_name)
    return str(folder)


class Reference:
    """Each method gives the logits of the token after `text` and `path`, from the text alone."""

    def __init__(self, target, config, tensors):
        self.target, self.config = target, config
        self.tensors = {name.removeprefix("medusa_head."): tensor for name, tensor in tensors.items()}
        self._states = {}

    def medusa(self, text, path):
        head, num_blocks = len(path), self.config["medusa_num_layers"]
        x = self._residual_blocks(self._hidden_states(text)[-1][-1], head, num_blocks)
        return linear(x, self.tensors.get(f"{head}.{num_blocks}.weight", self.target.lm_head.weight))

    def redrafter(self, text, path):
        state = torch.zeros(SIZE)
        for embedding in self._embed([text[-1], *path]):
            if self.config["rnn"]:
                state = silu(self._linear("rnn_w", embedding) + self._linear("rnn_u", state))
            else:
                state = state + embedding
        x = torch.cat([self._hidden_states(text)[-1][-1], state])
        x = self._linear("input_proj", x) if "input_proj.weight" in self.tensors else x
        return self._linear("lm_head.2", self._residual_blocks(x, "lm_head", 2))

    def eagle1(self, text, path):
        states, token_ids = self._hidden_states(text)[-1], [*text[1:], *path]
        while len(states) <= len(token_ids):
            x = self._linear("fc", torch.cat([self._embed(token_ids[: len(states)]), states], dim=1))
            states = torch.cat([states, self._decoder_layer("layers.0", x, x)[-1:]])
        return self.target.lm_head(states[-1])

    def eagle3(self, text, path):
        hidden, token_ids = self._hidden_states(text), [*text[1:], *path]
        count = len(hidden) - 1
        taps = self.config.get("eagle_aux_hidden_state_layer_ids", (2, count // 2, count - 3))
        states = self._linear("fc", torch.cat([hidden[layer] for layer in taps], dim=1))
        while len(states) <= len(token_ids):
            embeddings = self._norm("midlayer.input_layernorm", self._embed(token_ids[: len(states)]))
            x = torch.cat([embeddings, self._norm("midlayer.hidden_norm", states)], dim=1)
            states = torch.cat([states, self._decoder_layer("midlayer", x, states)[-1:]])
        logits = torch.full((VOCAB_SIZE,), -torch.inf)
        logits[self.tensors["t2d"]] = self._linear("lm_head", self._norm("norm", states[-1]))
        return logits

    def _hidden_states(self, text):
        """Each layer's input, then the final state, at every position but the last."""
        if text not in self._states:
            output = self.target(torch.tensor([text[:-1]]), output_hidden_states=True)
            self._states[text] = [states[0] for states in output.hidden_states]
        return self._states[text]

    def _embed(self, token_ids):
        return self.tensors.get("embed_tokens.weight", self.target.model.embed_tokens.weight)[token_ids]

    def _linear(self, name, x):
        return linear(x, self.tensors[f"{name}.weight"], self.tensors.get(f"{name}.bias"))

    def _norm(self, name, x):
        return rms_norm(x, (SIZE,), self.tensors[f"{name}.weight"], self.config["rms_norm_eps"])

    def _residual_blocks(self, x, prefix, count):
        for index in range(count):
            x = x + silu(self._linear(f"{prefix}.{index}.linear", x))
        return x

    def _decoder_layer(self, prefix, x, residual):
        q, k, v = (
            self._linear(f"{prefix}.self_attn.{name}_proj", x).unflatten(1, (-1, HEAD_DIM)).transpose(0, 1)
            for name in "qkv"
        )
        frequencies = self.config["rope_theta"] ** -(torch.arange(0, HEAD_DIM, 2) / HEAD_DIM)
        turns = torch.exp(1j * torch.outer(torch.arange(len(x)).float(), frequencies))
        q, k = (torch.view_as_real(torch.complex(*each.chunk(2, 2)) * turns).flatten(2) for each in (q, k))
        attended = scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
        x = residual + self._linear(f"{prefix}.self_attn.o_proj", attended.transpose(0, 1).flatten(1))
        normed = self._norm(f"{prefix}.post_attention_layernorm", x)
        gate, up = (self._linear(f"{prefix}.mlp.{name}_proj", normed) for name in ("gate", "up"))
        return x + self._linear(f"{prefix}.mlp.down_proj", silu(gate) * up)
