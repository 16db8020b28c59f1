"""Continuous batching on llama.cpp's low-level API, with a sequence id for each client."""

import argparse
import itertools
import operator
import os
from collections.abc import Callable
from dataclasses import dataclass, field

import llama_cpp as llama
import numpy as np

THREADS = len(os.sched_getaffinity(0))
BATCH_TOKENS = 2048  # llama.cpp's default, which it computes 512 at a time
_SHORTEST_SHARED = 16  # a shorter prefix isn't worth a copy of the KV

Emit = Callable[[list[int] | None], object]  # new token ids, or None at the end


@dataclass
class Slot:
    """A finished request leaves its tokens here, and its KV in the cache, until the slot is used again."""

    sequence_id: int
    tokens: list[int] = field(default_factory=list)
    computed: int = 0
    remaining: int = 0
    emit: Emit = print


class LlamaEngine:
    def __init__(self, options: argparse.Namespace) -> None:
        llama.llama_backend_init()
        model = llama.llama_model_load_from_file(bytes(options.model), llama.llama_model_default_params())
        params = llama.llama_context_default_params()
        params.n_ctx, params.n_seq_max = options.clients * options.context, options.clients
        params.n_batch, params.n_threads, params.n_threads_batch = BATCH_TOKENS, THREADS, THREADS
        params.flash_attn_type, params.kv_unified = options.flash_attention, options.unified_kv
        params.no_perf = True
        self._context = llama.llama_init_from_model(model, params)
        self._memory = llama.llama_get_memory(self._context)
        self._vocabulary_size = llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model))
        self._batch = llama.llama_batch_init(BATCH_TOKENS, 0, 1)
        self._slots = [Slot(index) for index in range(options.clients)]
        self._waiting: list[tuple[list[int], int, Emit]] = []

    def is_busy(self) -> bool:
        return bool(self._waiting) or any(slot.remaining for slot in self._slots)

    def add(self, prompt: list[int], count: int, emit: Emit) -> None:
        self._waiting.append((prompt, count, emit))

    def step(self) -> None:
        self._waiting = [request for request in self._waiting if not self._admit(*request)]
        self._batch.n_tokens = 0
        running = [slot for slot in self._slots if slot.remaining]
        sampled = []
        for slot in sorted(running, key=lambda each: len(each.tokens) - each.computed > 1):
            self._append(slot, min(len(slot.tokens), slot.computed + BATCH_TOKENS - self._batch.n_tokens))
            if slot.computed == len(slot.tokens):
                self._batch.logits[self._batch.n_tokens - 1] = True
                sampled.append((slot, self._batch.n_tokens - 1))
        self._decode()
        for slot, row in sampled:
            slot.tokens.append(int(self._logits(row).argmax()))
            slot.remaining -= 1
            slot.emit(slot.tokens[-1:])
            if not slot.remaining:
                slot.emit(None)

    def score(self, tokens: list[int]) -> np.ndarray:
        """The logits at every position."""
        llama.llama_memory_clear(self._memory, False)
        self._batch.n_tokens = 0
        self._append(Slot(0, tokens), len(tokens), with_logits=True)
        self._decode()
        return np.stack([self._logits(row) for row in range(len(tokens))])

    def _admit(self, prompt: list[int], count: int, emit: Emit) -> bool:
        """A request waits for a free slot, and for any prefix of its own that is being computed."""
        shared = [_count_shared(slot.tokens, prompt[:-1]) for slot in self._slots]
        ready = [min(length, slot.computed) for length, slot in zip(shared, self._slots, strict=True)]
        free = [slot for slot in self._slots if not slot.remaining]
        if not free or max(shared) - max(ready) >= _SHORTEST_SHARED:
            return False
        slot, length = max(free, key=lambda each: ready[each.sequence_id]), max(ready)
        if length - ready[slot.sequence_id] >= _SHORTEST_SHARED:
            llama.llama_memory_seq_rm(self._memory, slot.sequence_id, -1, -1)
            llama.llama_memory_seq_cp(self._memory, ready.index(length), slot.sequence_id, -1, -1)
        else:
            length = ready[slot.sequence_id]
        llama.llama_memory_seq_rm(self._memory, slot.sequence_id, length, -1)
        slot.tokens, slot.computed, slot.remaining, slot.emit = list(prompt), length, count, emit
        return True

    def _append(self, slot: Slot, stop: int, with_logits: bool = False) -> None:
        batch = self._batch
        for row, position in enumerate(range(slot.computed, stop), batch.n_tokens):
            batch.token[row], batch.pos[row], batch.logits[row] = slot.tokens[position], position, with_logits
            batch.n_seq_id[row], batch.seq_id[row][0] = 1, slot.sequence_id
        batch.n_tokens += stop - slot.computed
        slot.computed = stop

    def _decode(self) -> None:
        if status := llama.llama_decode(self._context, self._batch):
            raise RuntimeError(f"llama_decode returned {status}")

    def _logits(self, row: int) -> np.ndarray:
        return np.ctypeslib.as_array(llama.llama_get_logits_ith(self._context, row), (self._vocabulary_size,))


def _count_shared(first: list[int], second: list[int]) -> int:
    return sum(itertools.takewhile(bool, map(operator.eq, first, second)))
