"""An encoder, and a decoder that attends to its output.

A sequence is the encoder's input, padded to whole pages, and then the decoder's tokens. The pages of the
first part hold each decoder layer's keys and values for cross-attention, so the prefix cache, forks and the
tiers share and move them like any KV.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import torch
from torch import Tensor

from radixserve.engine.models.config import ModelConfig
from radixserve.engine.models.encoder import PackedStack
from radixserve.engine.models.families.encoders import EncoderDecoderFamily
from radixserve.engine.models.tensors import Tensors
from radixserve.kernels import blocks
from radixserve.kernels.interface import Backend, Batch, KVPool, LayerCache, Operations, Quantization, Value
from radixserve.kernels.transfer import upload_indices

_PADDING_FACTOR = 8  # a graph's batch has fewer sequences than this many for each slot


class EncoderDecoder:
    """A token's layout holds its position in the decoder, and that plus the length of the encoder's input."""

    can_be_captured = True

    def __init__(
        self,
        config: ModelConfig,
        tensors: Tensors,
        backend: Backend,
        limits: tuple[int, int],
        quantization: Quantization | None,
    ) -> None:
        family = config.family
        assert isinstance(family, EncoderDecoderFamily)
        self.config, self.backend, body, device = config, backend, family.body_of(tensors), backend.device
        self._family, self._limits = family, limits
        self.mixer_specs = family.mixer_specs(sum(limits), device)
        shape, bits = (config.vocab_size, config.pretrained.hidden_size), quantization and "int8"
        table = body.take(family.embeddings, *shape)
        self._embeddings = self._head = backend.pack_matrix(_narrowed(table), bits)
        if family.head in tensors and not torch.equal(head := tensors.take(family.head, *shape), table):
            self._head = backend.pack_matrix(_narrowed(head), bits)
        self._logit_bias = blocks.pack(family.logit_bias(tensors), backend)
        self._stem = [backend.pack_matrix(each) for each in family.stem(body)]
        self._encoder = PackedStack(family.encoder(body, limits[0], device), backend, quantization)
        self._decoder = PackedStack(family.decoder(body, limits[1], device), backend, quantization)
        self.weight_bytes = sum(tensors.taken.values())

    def bind(self, caches: Sequence[LayerCache], tapped_layers: Sequence[int] = ()) -> None:
        backend, pool = self.backend, caches[0].pool
        self._tables, self._page_size = pool.block_tables, pool.spec.page_size
        num_pages = [-(-limit // self._page_size) for limit in self._limits]
        self._indices = upload_indices(
            range(max(*self._limits, _PADDING_FACTOR * len(self._tables))), backend.device
        )
        # The decoder's own KV, through tables that leave out each sequence's first pages.
        self._own = replace(
            pool, block_tables=self._tables.new_zeros(_PADDING_FACTOR * len(self._tables), num_pages[1])
        )
        self._steps = []
        for (attention, *rest), cache in zip(self._decoder.layers, caches, strict=True):
            own = blocks.stack(backend, [blocks.Layer(attention)], [LayerCache(self._own, cache.layer)])
            self._steps.append((own, blocks.stack(backend, [blocks.Layer(*rest)], [cache])))
        self._store = backend.fuse(partial(self._store_all, caches))

        spec = replace(pool.spec, num_layers=1, dtype=str(backend.dtype).removeprefix("torch."))
        pages = pool.pages.new_empty(num_pages[0], backend.page_bytes(spec))
        scratch = LayerCache(KVPool(spec, pages, self._indices[None, : num_pages[0]]), 0)
        self._encode = blocks.stack(backend, self._encoder.layers, [scratch] * len(self._encoder.layers))

    def encode(self, source: Tensor, slot: int, start: int) -> None:
        """Run the encoder on token ids or audio features, and store its output's KV from `start` on."""
        hidden = self._listen(source) if self._stem else self.embed(source)
        length, device = len(hidden), self.backend.device
        scalars = upload_indices([0, length, 0, length - start, slot], device)
        positions, last = self._indices[:length], scalars[1:2].expand(length).sub(1)
        whole = Batch(positions, scalars[:2], scalars[1:2], scalars[:1], 0, length, None, last[:, None], last)
        encoded = self._encoder.end(self._encode(self._encoder.begin(hidden, positions), whole))
        self._store(
            encoded[start:],
            Batch(positions[start:], scalars[2:4], scalars[1:2], scalars[4:], 0, length),
            scalars[:0],
        )

    def embed(self, token_ids: Tensor) -> Tensor:
        embeddings, scale = self.backend.embed(token_ids, self._embeddings), self._family.embedding_scale
        return embeddings if scale == 1 else embeddings.mul_(scale)

    def embed_inputs(self, token_ids: Tensor, images: Sequence[tuple[Tensor, Tensor]] = ()) -> Tensor:
        return self.embed(token_ids)

    def forward(self, embeddings: Tensor, batch: Batch, rows: Tensor | None = None) -> Tensor:
        own, cross = self._split(batch)
        hidden = self._decoder.begin(embeddings, own.positions)
        for attend, rest in self._steps:
            hidden = rest(attend(hidden, own), cross)
        return self._decoder.end(hidden if rows is None else hidden[rows])

    def logits(self, hidden: Tensor) -> Tensor:
        divisor = self._family.logit_divisor
        logits = self.backend.logits(hidden if divisor == 1 else hidden / divisor, self._head)
        return logits if self._logit_bias is None else logits.add_(self._logit_bias)

    def _split(self, batch: Batch) -> tuple[Batch, Batch]:
        """The batch as the decoder's attention sees it, and as cross-attention does.

        For that, each token is a sequence of its own, which stands at the last position of the input.
        """
        num_tokens, num_sequences, layout = len(batch.positions), len(batch.slots), batch.rope_positions
        positions = batch.positions if layout is None else layout[:, 0].contiguous()
        lengths = torch.ones_like(positions) if layout is None else (layout[:, 1] - positions).clamp_(min=1)
        starts = (batch.positions - positions)[batch.query_starts[:-1].clamp(max=num_tokens - 1)]
        tables, width = self._own.block_tables, self._tables.shape[1]
        columns = (starts[:, None] // self._page_size + self._indices[: tables.shape[1]]).clamp_(0, width - 1)
        tables[:num_sequences] = self._tables[batch.slots[:, None], columns]
        kv_lens, slots = (batch.kv_lens - starts).clamp_(min=0), self._indices[:num_sequences]
        own = Batch(positions, batch.query_starts, kv_lens, slots, batch.num_generation, batch.max_kv_len)
        tokens = torch.arange(num_tokens + 1, dtype=torch.int32, device=positions.device)
        owners = torch.searchsorted(batch.query_starts[1:], tokens[:-1], right=True).clamp_(
            max=num_sequences - 1
        )
        each_alone = tokens.minimum(batch.query_starts[-1:])
        return own, Batch(
            lengths - 1,
            each_alone,
            lengths * each_alone.diff(),
            batch.slots[owners],
            num_tokens,
            batch.max_kv_len,
        )

    def _store_all(
        self, caches: Sequence[LayerCache], ops: Operations, encoded: Value, _: Value | None
    ) -> Value:
        nothing = ops.select(encoded)
        for layer, cache in zip(self._decoder.layers, caches, strict=True):
            stored = layer[1].body.store(ops, encoded, cache)
            nothing, _ = ops.add_and_norm(nothing, ops.linear(stored, layer[1].body.output), 1.0, None, None)
        return nothing

    def _listen(self, features: Tensor) -> Tensor:
        """Each convolution is a product with three frames side by side. The second skips every other."""
        hidden = features.to(self.backend.dtype)
        for stride, convolution in enumerate(self._stem, 1):
            frames = torch.nn.functional.pad(hidden, (0, 0, 1, 1)).unfold(0, 3, stride).mT.flatten(1)
            hidden = self.backend.linear(frames.contiguous(), convolution)
        return hidden


def _narrowed(head: Tensor) -> Tensor:
    """Whisper's float32 checkpoints hold float16 values, and the head is most of what a step reads."""
    is_exact = head.dtype == torch.float32 and all(
        rows.half().float().equal(rows) for rows in head.split(1024)
    )
    return head.half() if is_exact else head
