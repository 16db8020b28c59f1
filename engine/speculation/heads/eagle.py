"""Drafts with EAGLE, whose KV lives in the target's pages.

Its position p holds the target's state at p and the token at p + 1.
"""

from collections.abc import Sequence
from itertools import accumulate, groupby
from typing import NamedTuple

import torch
from torch import Tensor

from radixserve.engine.models.decoder import Decoder
from radixserve.engine.requests.choice import Choice
from radixserve.engine.speculation.drafter import Verified
from radixserve.engine.speculation.heads.eagle_network import EagleNetwork
from radixserve.engine.speculation.heads.head import Head
from radixserve.engine.speculation.heads.layers import Guesses, LayerLoader
from radixserve.engine.speculation.heads.tree import Expand, Node, TreeShape
from radixserve.kernels.interface import Batch, LayerCache, TreeMask
from radixserve.kernels.transfer import upload_indices

_MAX_DEPTH = 8


class _Span(NamedTuple):
    """A choice's new tokens in a pass through the layer."""

    slot: int
    token_ids: Sequence[int]
    positions: Sequence[int]
    kv_length: int


class Eagle(Head):
    hidden_states = "all"

    def __init__(
        self, load: LayerLoader, target: Decoder, context_length: int, max_nodes: int | None
    ) -> None:
        super().__init__(TreeShape.read(load.checkpoint, "eagle_choices", _MAX_DEPTH), max_nodes)
        self._network = EagleNetwork(load, target, context_length)
        self._device = load.backend.device
        self.tapped_layers = self._network.tapped_layers
        self.attention_specs = (self._network.spec,)
        self._is_drafting = False
        # While drafts are being asked for, `observe` gives the next one's first states.
        self._root_states: dict[Choice, Tensor] = {}

    def bind(self, caches: Sequence[LayerCache]) -> None:
        self._network.bind(caches)

    def observe(self, results: Sequence[Verified]) -> None:
        super().observe(results)
        was_drafting, self._is_drafting, self._root_states = self._is_drafting, False, {}
        # A reply that ends on an accepted draft has no token after its last state, which no one will reuse.
        known = [
            (each.choice, each.start, each.hidden[:count] if count < len(each.hidden) else each.hidden)
            for each in results
            if each.hidden is not None and (count := len(each.choice.token_ids) - 1 - each.start) > 0
        ]
        if not known:
            return
        spans = [_text_span(choice, start, start + len(hidden)) for choice, start, hidden in known]
        states = self._network.read_target(torch.cat([hidden for _, _, hidden in known]))
        token_ids, batch = self._lay_out(spans)
        stops = accumulate(len(span.token_ids) for span in spans) if was_drafting else ()
        roots = self._network.advance(states, token_ids, batch, self._upload([stop - 1 for stop in stops]))
        self._root_states = dict(zip((choice for choice, _, _ in known), roots, strict=False))

    def _start(self, choices: Sequence[Choice]) -> Expand:
        self._is_drafting = True
        states = self._states_at_roots(choices)
        # Expanded nodes are stored from the root's position on, in the order in which they come.
        starts = [len(choice.token_ids) - 1 for choice in choices]
        num_stored = [0] * len(choices)
        paths: dict[Node | None, list[int]] = {}

        def expand(level: Sequence[Node], count: int) -> list[Guesses]:
            nonlocal states
            if depth := len(level[0].ranks):
                spans, tree_starts = [], []
                for tree, nodes in groupby(level, lambda node: node.tree):
                    token_ids = []
                    for node in nodes:
                        paths[node] = [*paths.get(node.parent, ()), num_stored[tree]]
                        num_stored[tree] += 1
                        token_ids.append(node.token_id)
                    positions = [starts[tree] + depth - 1] * len(token_ids)
                    spans.append(
                        _Span(choices[tree].slot, token_ids, positions, starts[tree] + num_stored[tree])
                    )
                    tree_starts.append(starts[tree])
                mask = TreeMask(
                    self._upload(tree_starts), upload_indices([paths[n] for n in level], self._device)
                )
                inputs, batch = self._lay_out(spans, mask)
                parents = states.index_select(0, self._upload([node.parent_row for node in level]))
                states = self._network.advance(parents, inputs, batch)
            return self._network.guess(states, count)

        return expand

    def _states_at_roots(self, choices: Sequence[Choice]) -> Tensor:
        if self._root_states:
            return torch.stack([self._root_states[choice] for choice in choices])
        # This writes again what `observe` wrote. No other sequence reads a choice's last computed position.
        spans = [_text_span(each, len(each.token_ids) - 2, len(each.token_ids) - 1) for each in choices]
        token_ids, batch = self._lay_out(spans)
        states = self._network.read_target(self._last_states(choices))
        return self._network.advance(states, token_ids, batch)

    def _lay_out(self, spans: Sequence[_Span], mask: TreeMask | None = None) -> tuple[Tensor, Batch]:
        lengths = [len(span.token_ids) for span in spans]
        kv_lengths = [span.kv_length for span in spans]
        num_generation = 0 if mask else next((i for i, n in enumerate(lengths) if n > 1), len(spans))
        batch = Batch(
            positions=self._upload([position for span in spans for position in span.positions]),
            query_starts=self._upload([0, *accumulate(lengths)]),
            kv_lens=self._upload(kv_lengths),
            slots=self._upload([span.slot for span in spans]),
            num_generation=num_generation,
            max_kv_len=max(kv_lengths),
            tree=mask,
        )
        return self._upload([token_id for span in spans for token_id in span.token_ids]), batch

    def _upload(self, values: Sequence[int]) -> Tensor:
        return upload_indices(values, self._device)


def _text_span(choice: Choice, start: int, stop: int) -> _Span:
    return _Span(choice.slot, choice.token_ids[start + 1 : stop + 1], range(start, stop), stop)
