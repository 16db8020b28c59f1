"""Drafts with a decoder layer whose KV lives in the target's pages: EAGLE's, or a checkpoint's own MTP layer.

Its position p holds the target's state at p and the token at p + 1.
"""

from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate

import torch
from torch import Tensor

from radixserve.engine.requests.choice import Choice
from radixserve.engine.runner.graphs import Capture, GraphCache
from radixserve.engine.scheduler.batch import kv_bucket
from radixserve.engine.speculation.drafter import Verified
from radixserve.engine.speculation.heads.eagle_network import EagleNetwork
from radixserve.engine.speculation.heads.head import Head
from radixserve.engine.speculation.heads.layers import Guesses
from radixserve.engine.speculation.heads.mtp_network import MtpNetwork
from radixserve.engine.speculation.heads.tree import Expand, Level, TreeShape
from radixserve.kernels.interface import Batch, LayerCache, TreeMask
from radixserve.kernels.transfer import upload_indices

MAX_DEPTH = 8
_MAX_GRAPH_TOKENS = 8  # larger steps have too many sizes for any to come again

# Choices, their tokens, the first ones with a token each, a bound on their KV, and whether to give roots.
_CatchUp = tuple[int, int, int, int, bool]


class Eagle(Head):
    hidden_states = "all"

    def __init__(
        self,
        network: EagleNetwork | MtpNetwork,
        shape: TreeShape,
        max_nodes: int | None,
        device: torch.device,
    ) -> None:
        super().__init__(shape, max_nodes, device)
        self._network = network
        self.tapped_layers, self.mixer_specs = network.tapped_layers, (network.spec,)
        self._is_drafting = False
        # While drafts are being asked for, `observe` gives the next one's first states.
        self._next_roots: dict[Choice, Tensor] = {}
        self._catch_up_graphs: GraphCache[_CatchUp, Tensor] | None = None

    def use_graphs(self, capture: Capture | None) -> None:
        super().use_graphs(capture)
        self._catch_up_graphs = GraphCache(self._advance, capture) if capture else None

    def bind(self, caches: Sequence[LayerCache]) -> None:
        self._network.bind(caches)

    def observe(self, results: Sequence[Verified]) -> None:
        super().observe(results)
        was_drafting, self._is_drafting, self._next_roots = self._is_drafting, False, {}
        # A reply that ends on an accepted draft has no token after its last state, which no one will reuse.
        known = [
            (each.choice, each.start, each.hidden[:count] if count < len(each.hidden) else each.hidden)
            for each in results
            if each.hidden is not None and (count := len(each.choice.token_ids) - 1 - each.start) > 0
        ]
        if not known:
            return
        spans = [(choice, start, start + len(hidden)) for choice, start, hidden in known]
        states = known[0][2] if len(known) == 1 else torch.cat([hidden for _, _, hidden in known])
        roots = self._catch_up(spans, states, wants_roots=was_drafting)
        self._next_roots = {choice: roots[row] for row, (choice, _, _) in enumerate(known) if was_drafting}

    def follow(self, hidden: Tensor, token_ids: Tensor, batch: Batch) -> None:
        # Without the padding, and with plain positions, as when it drafts.
        batch = replace(
            batch, positions=batch.positions[: len(hidden)], rope_positions=None, last_visible=None
        )
        self._network.advance(self._network.read_target(hidden), token_ids, batch, token_ids[:0])

    def _start(self, states: Tensor, positions: Tensor, slots: Tensor, max_kv_len: int) -> Expand:
        """Expanded nodes are stored from the root's position on, in the order in which they come."""
        num_trees, num_stored, paths = len(states), 0, positions.new_empty(len(states), 0)

        def count_up(start: int, count: int, step: int = 1) -> Tensor:
            return torch.arange(start, start + count * step, step, dtype=torch.int32, device=self._device)

        def expand(level: Level, count: int) -> Guesses:
            nonlocal states, num_stored, paths
            if level.depth:
                tree = None
                if level.parents is not None:
                    own = count_up(num_stored, level.width).repeat(num_trees)
                    paths = torch.cat([level.inherit(paths), own[:, None]], 1)
                    tree = TreeMask(positions, paths)
                num_stored += level.width
                batch = Batch(
                    positions=level.repeat(positions + (level.depth - 1)),
                    query_starts=count_up(0, num_trees + 1, level.width),
                    kv_lens=positions + num_stored,
                    slots=slots,
                    num_generation=0 if tree else num_trees,
                    max_kv_len=max_kv_len,
                    tree=tree,
                )
                states = self._network.advance(level.inherit(states), level.token_ids, batch)
            return self._network.guess(states, count)

        return expand

    def _root_states(self, choices: Sequence[Choice]) -> Tensor:
        self._is_drafting = True
        if self._next_roots:
            return torch.stack([self._next_roots[choice] for choice in choices])
        # This writes again what `observe` wrote. No other sequence reads a choice's last computed position.
        spans = [(each, len(each.token_ids) - 2, len(each.token_ids) - 1) for each in choices]
        return self._catch_up(spans, super()._root_states(choices), wants_roots=True)

    def _catch_up(
        self, spans: Sequence[tuple[Choice, int, int]], hidden: Tensor, wants_roots: bool
    ) -> Tensor:
        """Write the KV of these positions of each choice, and perhaps give each one's last state."""
        lengths, stops = [stop - start for _, start, stop in spans], [stop for _, _, stop in spans]
        packed = [
            *(
                token_id
                for choice, start, stop in spans
                for token_id in choice.token_ids[start + 1 : stop + 1]
            ),
            *(position for _, start, stop in spans for position in range(start, stop)),
            *accumulate(lengths, initial=0),
            *stops,
            *(choice.slot for choice, _, _ in spans),
        ]
        num_generation = next((index for index, length in enumerate(lengths) if length > 1), len(spans))
        size = len(spans), sum(lengths), num_generation, kv_bucket(max(stops)), wants_roots
        inputs = hidden, upload_indices(packed, self._device)
        if self._catch_up_graphs is None or sum(lengths) > _MAX_GRAPH_TOKENS:
            return self._advance(size, *inputs)
        return self._catch_up_graphs.run(size, *inputs).clone()  # which the next replay of any would spoil

    def _advance(self, size: _CatchUp, hidden: Tensor, packed: Tensor) -> Tensor:
        count, num_tokens, num_generation, max_kv_len, wants_roots = size
        fields = packed.split_with_sizes([num_tokens, num_tokens, count + 1, count, count])
        token_ids, positions, query_starts, kv_lens, slots = fields
        batch = Batch(positions, query_starts, kv_lens, slots, num_generation, max_kv_len)
        rows = query_starts[1:] - 1 if wants_roots else token_ids[:0]
        return self._network.advance(self._network.read_target(hidden), token_ids, batch, rows)
