"""Replies laid end to end, as a student reads them."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import NamedTuple

import torch
from torch import Tensor

from radixserve.engine.speculation.heads.eagle_network import default_taps
from radixserve.engine.training.replies import RecordedReply
from radixserve.engine.training.teacher import Target

DEPTH = 3  # how many tokens ahead students learn to draft


class Span(NamedTuple):
    """The rows of one reply."""

    start: int
    first_root: int
    stop: int

    @property
    def num_roots(self) -> int:
        return self.stop - DEPTH - self.first_root


def count_roots(reply: RecordedReply) -> int:
    return max(0, len(reply.token_ids) - reply.num_prompt_tokens - DEPTH)


@dataclass(frozen=True)
class Examples:
    """A row is a position: the target's states there, and the token that came next.

    A draft starts from a root row. At depth d, from 0, it knows the next tokens of rows up to root + d, and
    is to give the final state of row root + d + 1.
    """

    final: Tensor
    taps: Tensor
    next_ids: Tensor
    spans: list[Span]
    roots: Tensor

    @classmethod
    def gather(cls, replies: Sequence[RecordedReply], target: Target) -> "Examples":
        device, hidden_size = target.head.device, target.head.shape[1]
        states = torch.cat([reply.states for reply in replies]).to(device).unflatten(1, (-1, hidden_size))
        taps = default_taps(target.num_layers)
        columns = [1 + sorted(set(taps)).index(layer) for layer in taps]
        starts = accumulate((len(reply.states) for reply in replies), initial=0)
        spans = [
            Span(start, start + reply.num_prompt_tokens - 1, start + len(reply.states))
            for start, reply in zip(starts, replies, strict=False)
        ]
        return cls(
            final=states[:, 0].float(),
            taps=states[:, columns].flatten(1).float(),
            next_ids=torch.cat([reply.token_ids[1:] for reply in replies]).to(device),
            spans=spans,
            roots=torch.cat([torch.arange(each.num_roots) + each.first_root for each in spans]).to(device),
        )

    def spans_at(self, depth: int) -> list[Span]:
        """Deeper guesses are accepted less often, so each depth is trained on half as many replies."""
        return self.spans[: -(-len(self.spans) // 2**depth)]

    def roots_at(self, depth: int) -> Tensor:
        return self.roots[: sum(span.num_roots for span in self.spans_at(depth))]
