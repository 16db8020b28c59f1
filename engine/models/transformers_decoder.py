"""Any attention-only causal model of transformers, on its own modelling code and our paged attention."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, cast

import torch
from torch import Tensor, nn
from transformers import AutoModelForCausalLM, PreTrainedModel
from transformers.pytorch_utils import Conv1D

from radixserve.engine.models.attention_plugin import describe_layers, run_with
from radixserve.engine.models.config import ModelConfig
from radixserve.engine.models.pretrained import load_pretrained
from radixserve.engine.models.weights import refuse_unread
from radixserve.engine.types.errors import StartupError
from radixserve.kernels.interface import (
    AttentionSpec,
    Backend,
    Batch,
    KVDtype,
    LayerCache,
    LayerStack,
    PoolSpec,
)
from radixserve.kernels.testing.synthetic import Chunk, batch_of, poisoned_pool

# The start-up check feeds two texts side by side, in two steps.
_CHECK_STEPS = ([Chunk(0, 0, 3), Chunk(1, 0, 5)], [Chunk(0, 3, 12), Chunk(1, 5, 12)])
_CHECK_LENGTH = 12
_CHECK_PAGE_SIZE = 16
_FLOAT32_TOLERANCE, _HALF_TOLERANCE = 1e-3, 0.1  # of the logits' error, relative to their spread


class TransformersDecoder:
    """A `LanguageModel`. The flat batch goes through the model as one text with unusual positions."""

    can_be_captured = False  # modelling code may branch on its tensors, as expert routing does

    def __init__(self, config: ModelConfig, folder: Path, backend: Backend, context_length: int) -> None:
        self.config = config
        self.backend = backend
        self.mixer_specs: list[AttentionSpec] = []
        self._attentions: list[LayerStack] = []
        options = {"attn_implementation": "eager", "trust_remote_code": config.has_own_code}
        self._model, unread = load_pretrained(
            AutoModelForCausalLM, folder, backend.device, backend.dtype, **options
        )
        refuse_unread(unread, config.pretrained)
        self.weight_bytes = sum(each.numel() for each in self._model.parameters()) * config.dtype.itemsize
        if any(isinstance(module, nn.Conv1d) for module in self._model.modules()):
            raise StartupError(
                "unsupported model: it has recurrent or convolution layers, whose state isn't KV"
            )
        try:
            self._adapt(context_length)
        except StartupError:
            raise
        except Exception as error:  # the model's code may raise anything
            reason = f"{type(error).__name__}: {error}"
            raise StartupError(f"unsupported model: its code fails on paged attention ({reason})") from error

    def bind(self, caches: Sequence[LayerCache], tapped_layers: Sequence[int] = ()) -> None:
        if tapped_layers:
            raise StartupError("this drafter reads inner layers, which only the built-in decoder can give")
        self._attentions = list(map(self._bind_attention, self.mixer_specs, caches))

    def embed(self, token_ids: Tensor) -> Tensor:
        return cast(Tensor, self._model.get_input_embeddings()(token_ids))

    def embed_inputs(self, token_ids: Tensor, images: Sequence[tuple[Tensor, Tensor]] = ()) -> Tensor:
        return self.embed(token_ids)

    def forward(self, embeddings: Tensor, batch: Batch, rows: Tensor | None = None) -> Tensor:
        attentions = iter(self._attentions)
        hidden: Tensor = run_with(
            lambda qkv: next(attentions)(qkv.to(self.backend.dtype), batch),
            self._run_body,
            inputs_embeds=embeddings[None],
            position_ids=batch.positions.long()[None],
            use_cache=False,
        )[0][0]
        return hidden if rows is None else hidden[rows]

    def logits(self, hidden: Tensor) -> Tensor:
        logits: Tensor = self._model(inputs_embeds=hidden[None], use_cache=False).logits
        return logits[0].float().contiguous()

    def _bind_attention(self, spec: AttentionSpec, cache: LayerCache) -> LayerStack:
        return self.backend.fuse(lambda ops, qkv, _: ops.attend(qkv, spec, cache, None))

    def _adapt(self, context_length: int) -> None:
        generator = torch.Generator().manual_seed(0)
        texts = torch.randint(self.config.vocab_size, (2, _CHECK_LENGTH), generator=generator)
        texts = texts.to(self.backend.device)
        expected, outputs = self._trace(texts)
        self.mixer_specs = describe_layers(self._model, texts[:1], max(context_length, _CHECK_LENGTH))
        if len(self.mixer_specs) < getattr(self.config.pretrained, "num_hidden_layers", 0):
            raise StartupError(f"unsupported model: only {len(self.mixer_specs)} of its layers are attention")
        # Models scale, cap or project around their head. With a body that only hands its input on, the
        # model's own `forward` does just that part.
        body = next(each for each in outputs if isinstance(each, PreTrainedModel) and each is not self._model)
        self._run_body, output_type = body.forward, outputs[body]
        vars(body)["forward"] = lambda *_, **inputs: output_type(last_hidden_state=inputs["inputs_embeds"])
        if self.backend.device.type == "cpu":
            for module in outputs:
                if type(module) in (nn.Linear, Conv1D):
                    self._move_to_backend(module)
        self._check(texts, expected)

    def _trace(self, texts: Tensor) -> tuple[Tensor, dict[nn.Module, type]]:
        """The untouched model's logits, and the modules that ran (outermost first) with output types."""
        output_types: dict[nn.Module, type] = {}
        hooks = [
            module.register_forward_hook(lambda each, _, output: output_types.update({each: type(output)}))
            for module in self._model.modules()
        ]
        logits = self._model(texts, attention_mask=torch.ones_like(texts), use_cache=False).logits.float()
        for hook in hooks:
            hook.remove()
        return logits, {each: output_types[each] for each in self._model.modules() if each in output_types}

    def _move_to_backend(self, linear: Any) -> None:
        """Our CPU product uses every core, and reads the weights at the width that they are stored in."""
        weight = linear.weight.T if isinstance(linear, Conv1D) else linear.weight
        stored = weight.to(self.config.dtype)
        matrix = self.backend.pack_matrix(stored if torch.equal(stored.float(), weight) else weight)
        bias, backend = linear.bias, self.backend

        def forward(x: Tensor) -> Tensor:
            product: Tensor = backend.linear(x.flatten(0, -2), matrix).unflatten(0, x.shape[:-1])
            return product if bias is None else product.add_(bias)

        linear.forward = forward
        linear.weight = nn.Parameter(weight.new_empty(0), requires_grad=False)  # some code asks its dtype

    def _check(self, texts: Tensor, expected: Tensor) -> None:
        """Catches whatever else mixes tokens or counts positions: batching and chunking must not matter."""
        self.bind([self._scratch_cache(spec) for spec in self.mixer_specs])
        actual = torch.empty_like(expected)
        for chunks in _CHECK_STEPS:
            batch = batch_of(chunks, texts.device)
            places = [chunk.slot for chunk in chunks for _ in range(chunk.start, chunk.end)], batch.positions
            actual[places] = self.logits(self.forward(self.embed(texts[places]), batch))
        self.bind(())
        # The median, as rounding may send the odd token to another expert.
        error = float(((actual - expected).std(-1) / expected.std(-1)).median())
        if not error <= (_FLOAT32_TOLERANCE if self.backend.dtype == torch.float32 else _HALF_TOLERANCE):
            raise StartupError(f"unsupported model: its logits are off by {error:.1%} on paged attention")

    def _scratch_cache(self, spec: AttentionSpec) -> LayerCache:
        dtype = cast(KVDtype, str(self.backend.dtype).removeprefix("torch."))
        pool_spec = PoolSpec(1, spec.num_kv_heads, spec.head_dim, _CHECK_PAGE_SIZE, dtype)
        return LayerCache(poisoned_pool(self.backend, pool_spec, 2, _CHECK_LENGTH), 0)
