"""A short comparison of a back end with the reference, for a server to run before it trusts a GPU."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from itertools import chain
from typing import Any

import torch
from torch import Tensor

from radixserve.kernels.blocks import Layer, Residual, pack, stack
from radixserve.kernels.experts import Routing
from radixserve.kernels.formats.codes import CodeFormat
from radixserve.kernels.interface import (
    Activation,
    Adapted,
    AttentionSpec,
    Backend,
    KVDtype,
    LayerCache,
    LowRank,
    Norm,
    Projection,
    Quantization,
    RecurrentSpec,
    TreeMask,
)
from radixserve.kernels.testing import experts, recurrent, reference
from radixserve.kernels.testing.synthetic import (
    OPTIONAL_PARTS,
    Chunk,
    batch_of,
    indices,
    poisoned_pool,
    random_codes,
    random_layer,
    random_matrix,
    rows_of,
    sampling_state,
)

# A name, the error found and the error allowed.
Finding = tuple[str, float, float]

_WIDTH = 256
TOKEN_COUNTS = (3, 9, 40, 70, 130, 260)  # each may take another tile
_VOCABULARY = 9000


class KernelMismatch(RuntimeError):
    """A kernel's result is further from the reference than rounding explains."""


def check_backend(
    backend: Backend,
    attention: AttentionSpec,
    kv_dtype: KVDtype,
    page_size: int,
    quantization: Quantization | None = None,
    *,
    activation: Activation = "silu",
    routing: Routing | None = None,
    deterministic: bool = False,
    trees: bool = False,
) -> dict[str, float]:
    """Return each kernel's error on random data, or raise `KernelMismatch` for the first that is wrong.

    `routing` adds experts, `trees` draft trees, and `deterministic` that results don't depend on the batch.
    """
    checks = _Checks(backend, attention, kv_dtype, page_size, quantization, deterministic)
    layers = checks.layers(activation, routing)
    return _judge(backend, chain(checks.matrices(), checks.attention(trees), layers, checks.sampling()))


def check_recurrent(backend: Backend, spec: RecurrentSpec) -> dict[str, float]:
    """As `check_backend`, for a mixer that takes a prompt and then decodes."""
    generator, pool = (
        torch.Generator().manual_seed(0),
        recurrent.poisoned_states(backend, spec.pool_spec(1), 1, 1),
    )
    layer = Layer(Residual(None, recurrent.random_mixer(spec, _WIDTH, generator)))
    fused = stack(backend, [pack(layer, backend)], [LayerCache(pool, 0)])
    x = torch.randn(6, _WIDTH, generator=generator).to(backend.dtype)
    chunks = Chunk(0, 0, 5), Chunk(0, 5, 6)
    results = [
        fused(rows_of([x], [each]).to(backend.device), batch_of([each], backend.device)) for each in chunks
    ]
    error = reference.relative_error(torch.cat(results), reference.layer(x, layer, "float32"))
    return _judge(backend, [("recurrent", error, reference.tolerance(backend.precision))])


def check_codes(backend: Backend, form: CodeFormat) -> dict[str, float]:
    """As `check_backend`, for products with a checkpoint's own codes."""
    generator = torch.Generator().manual_seed(0)
    weight = Projection.of(random_codes(form, 70, 352, generator))
    matrix = backend.pack_matrix(weight)
    allowed = reference.tolerance(backend.precision, quantization="int4")  # whose inputs are rounded alike
    inputs = [torch.randn(count, 352, generator=generator).to(backend.dtype) for count in TOKEN_COUNTS]
    errors = (
        reference.relative_error(backend.linear(x.to(backend.device), matrix), reference.linear(x, weight))
        for x in inputs
    )
    return _judge(backend, ((f"{form.bits}-bit product", error, allowed) for error in errors))


def check_adapters(backend: Backend, rank: int = 20) -> dict[str, float]:
    """As `check_backend`, for a gated projection whose tokens have two LoRA adapters, or none."""
    generator, modules = torch.Generator().manual_seed(0), torch.arange(80) // 40
    projection = Projection(random_matrix(80, 150, generator).float().chunk(2), gate="silu")
    updates = [
        LowRank(
            random_matrix(2 * each, 150, generator).float().view(2, each, 150),
            random_matrix(80, each, generator).float(),
            modules,
        )
        for each in (rank, 3)
    ]
    matrix = backend.pack_matrix(projection)
    adapted = Adapted(matrix, backend.adapter_slots(matrix, modules, len(updates), rank))
    for slot, update in enumerate(updates):
        adapted.slots.install(slot, adapted.slots.pack(update))
    x, slots = torch.randn(21, 150, generator=generator).to(backend.dtype), [0] * 9 + [1, -1, 0] * 4
    batch = replace(batch_of([Chunk(0, 0, len(x))], backend.device), adapters=indices(slots, backend.device))
    actual = backend.fuse(lambda ops, rows, _: ops.linear(rows, adapted))(x.to(backend.device), batch)
    merged = [reference.merged(projection, update) for update in updates] + [projection]
    expected = torch.stack([reference.linear(row, merged[slot]) for row, slot in zip(x, slots, strict=True)])
    error = reference.relative_error(actual, expected)
    return _judge(backend, [("LoRA", error, reference.tolerance(backend.precision))])


def _judge(backend: Backend, findings: Iterable[Finding]) -> dict[str, float]:
    errors: dict[str, float] = {}
    for name, error, allowed in findings:
        if not error <= allowed:
            raise KernelMismatch(
                f"The {name} kernel gives wrong results on {backend.device} in {backend.precision}: "
                f"its error is {error:.3g}, and at most {allowed:.3g} is allowed"
            )
        errors[name] = max(error, errors.get(name, 0.0))
    return errors


def _identical(name: str, actual: Tensor, expected: Tensor) -> Finding:
    return name, float((actual.cpu() != expected.cpu()).double().mean()), 0.0


class _Checks:
    def __init__(
        self,
        backend: Backend,
        spec: AttentionSpec,
        kv_dtype: KVDtype,
        page_size: int,
        quantization: Quantization | None,
        deterministic: bool,
    ) -> None:
        self.backend, self.device, self.spec = backend, backend.device, spec
        self.kv_dtype, self.quantization, self.deterministic = kv_dtype, quantization, deterministic
        self.pool_spec = spec.pool_spec(2, page_size, kv_dtype)
        self.generator = torch.Generator().manual_seed(0)
        # Keeps scores near 1 whatever the model's scale, as the tolerances assume.
        self.query_factor = spec.head_dim**-0.5 / spec.scale
        # Past two blocks of keys, if the model has that many positions.
        self.length = 140 if spec.rope is None else min(140, len(spec.rope))

    def _random(self, rows: int, width: int) -> Tensor:
        return torch.randn(rows, width, generator=self.generator).to(self.backend.dtype)

    def _close(self, name: str, actual: Tensor, expected: Tensor, kv_dtype: KVDtype = "float32") -> Finding:
        allowed = reference.tolerance(self.backend.precision, kv_dtype, self.quantization)
        return name, reference.relative_error(actual, expected), allowed

    def _attention_close(self, name: str, actual: Tensor, expected: Tensor) -> Finding:
        allowed = reference.tolerance(self.backend.precision, self.kv_dtype)
        return name, reference.relative_error(actual, expected), allowed

    def _cache(self) -> LayerCache:
        return LayerCache(poisoned_pool(self.backend, self.pool_spec, 2, self.length), layer=1)

    def matrices(self) -> Iterator[Finding]:
        backend, token_ids = self.backend, [_WIDTH - 1, 0, 17]
        weight, x = self._random(_WIDTH, _WIDTH), self._random(TOKEN_COUNTS[-1], _WIDTH)
        matrix = backend.pack_matrix(weight, self.quantization)
        exact = reference.dequantized(weight, self.quantization)
        embedded = backend.embed(indices(token_ids, self.device), matrix)
        yield self._close("embedding", embedded, exact[token_ids])
        for name, product in (("linear", backend.linear), ("logits", backend.logits)):
            results = [product(x[-count:].to(self.device), matrix) for count in TOKEN_COUNTS]
            for result in results:
                yield self._close(name, result, reference.linear(x[-len(result) :], exact))
                if self.deterministic:
                    yield _identical(f"batch-invariant {name}", result, results[-1][-len(result) :])
        norm = Norm(weight[0].float(), 1e-5)
        normed = backend.normalize(x[:3].to(self.device), pack(norm, backend))
        yield self._close("RMSNorm", normed, reference.normalize(x[:3], norm))

    def attention(self, trees: bool) -> Iterator[Finding]:
        backend, spec, cache, length = self.backend, self.spec, self._cache(), self.length
        sequences = [self._random(length, sum(spec.qkv_widths)) for _ in range(2)]
        for qkv in sequences:
            qkv[:, : spec.num_heads * spec.head_dim] *= self.query_factor
        expected = [reference.attend(qkv, spec, self.kv_dtype) for qkv in sequences]

        def attend(chunks: list[Chunk], num_generation: int = 0) -> Tensor:
            batch = batch_of(chunks, self.device, num_generation)
            return backend.attend(rows_of(sequences, chunks).to(self.device), spec, cache, batch)

        chunks = [Chunk(0, 0, length), Chunk(1, 0, min(5, length))]
        prefilled = attend(chunks)
        yield self._attention_close("prefill attention", prefilled, rows_of(expected, chunks))

        padded = torch.nn.functional.pad(sequences[0], (0, 0, 0, TOKEN_COUNTS[-1])).to(self.device)
        batch = batch_of(chunks[:1], self.device, padding=TOKEN_COUNTS[-1])
        long = backend.attend(padded, spec, cache, batch)[:length]
        yield self._attention_close("prefill attention", long, expected[0])
        if self.deterministic:
            yield _identical("batch-invariant attention", long, prefilled[:length])

        chunks = [Chunk(0, length - 1, length), Chunk(1, 0, 1), Chunk(0, 0, 0)]
        decoded = attend(chunks, num_generation=3)
        yield self._attention_close("decode attention", decoded, rows_of(expected, chunks))
        if self.deterministic:
            yield _identical("batch-invariant attention", decoded, prefilled[length - 1 : length + 1])

        if trees and length >= 3:
            # The sequence's third-last token, as the second child of the text before it.
            start = length - 3
            tree = TreeMask(indices([start], self.device), indices([[0], [1]], self.device))
            batch = batch_of([Chunk(0, start, start + 2)], self.device)
            batch = replace(batch, positions=indices([start, start], self.device), tree=tree)
            node = backend.attend(sequences[0][[start + 1, start]].to(self.device), spec, cache, batch)[1:]
            yield self._attention_close("tree attention", node, expected[0][start : start + 1])
            if self.deterministic:
                yield _identical("batch-invariant tree attention", node, prefilled[start : start + 1])

        pages = cache.pool.pages
        first = int(cache.pool.block_tables[0, 0])
        source, other = pages[first].clone(), int(cache.pool.block_tables[1, 0])
        backend.copy_pages(cache.pool, indices([first, 0], self.device), indices([0, other], self.device))
        yield _identical("page copy", pages[other], source)

    def layers(self, activation: Activation, routing: Routing | None) -> Iterator[Finding]:
        layer = random_layer(self.spec, _WIDTH, _WIDTH, self.generator, activation, OPTIONAL_PARTS)
        yield from self._layer("fused layer (norms, biases or activation)", layer, 5)
        if routing:
            mixture = experts.random_mixture(routing, _WIDTH, 48, self.generator, activation)
            yield from self._layer("experts", experts.alone_in(layer, mixture), *TOKEN_COUNTS[:3])

    def _layer(self, name: str, layer: Layer, *token_counts: int) -> Iterator[Finding]:
        fused = stack(self.backend, [pack(layer, self.backend, self.quantization)], [self._cache()])
        hidden, results = self._random(min(max(token_counts), self.length), _WIDTH), []
        expected = reference.layer(hidden, layer, self.kv_dtype, self.quantization)
        for count in token_counts:
            x = hidden[:count].to(self.device, copy=True)
            results.append(fused(x, batch_of([Chunk(0, 0, len(x))], self.device)))
            yield self._close(name, results[-1], expected[:count], self.kv_dtype)
        if self.deterministic and len(results) > 1:
            yield _identical(f"batch-invariant {name}", results[0], results[-1][: len(results[0])])

    def sampling(self) -> Iterator[Finding]:
        def draw(logits: Tensor, settings: list[dict[str, Any]]) -> Tensor:
            rows = indices(range(len(settings)), self.device)
            return self.backend.sample(
                logits.to(self.device), sampling_state(settings, self.device), rows, rows
            )

        # Filtering must equal removing the other tokens beforehand, as the noise stays the same.
        filters: list[dict[str, Any]] = [{"temperature": 0.0}, {"top_k": 20}, {"top_p": 0.1}, {"min_p": 0.3}]
        logits = torch.randn(len(filters), _VOCABULARY, generator=self.generator)
        kept = torch.stack(
            [reference.sampling_distribution(logits[row], **filters[row]) > 0 for row in range(4)]
        )
        unfiltered = draw(logits.masked_fill(~kept, -torch.inf), [{}] * len(filters))
        yield _identical("sampling", draw(logits, filters), unfiltered)

        # Draws from a flat row seldom coincide, unless the noise is missing.
        tokens = draw(torch.zeros(8, _VOCABULARY), [{}] * 8)
        yield "sampling noise", 1 - len(tokens.cpu().unique()) / len(tokens), 0.25
