"""Log-probabilities of chosen tokens and of their likeliest alternatives."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from radixserve.engine.types.outputs import Alternatives, TokenLogprob
from radixserve.engine.types.params import MAX_LOGPROBS

_LOWEST_LOGPROB = -9999.0


class Scores(NamedTuple):
    """For one position: the chosen token first, then the alternatives from the likeliest down."""

    token_ids: Sequence[int]
    logprobs: Sequence[float]
    rank: int | None = None  # of the chosen token

    def entry(self, num_alternatives: int, token_bytes: Callable[[int], bytes]) -> TokenLogprob:
        token_id, others = self.token_ids[0], tuple(self.token_ids[1 : 1 + num_alternatives])
        alternatives: Sequence[TokenLogprob] = ()
        if others:
            logprobs = tuple(self.logprobs[1 : 1 + num_alternatives])
            alternatives = Alternatives(others, tuple(map(token_bytes, others)), logprobs)
        return TokenLogprob(token_id, token_bytes(token_id), self.logprobs[0], alternatives, self.rank)


def rank(logits: Tensor, token_ids: Tensor) -> Tensor:
    """One more than the number of likelier tokens, for each row's token."""
    return 1 + (logits > logits.gather(1, token_ids.long().unsqueeze(1))).count_nonzero(dim=1)


def score(logits: Tensor, token_ids: Tensor) -> tuple[Tensor, Tensor]:
    """The first two fields of `Scores`, a row per row of `logits`."""
    logprobs = logits.log_softmax(dim=1)
    # Always as many as anyone may ask for, so that the order of ties doesn't depend on the neighbours.
    alternatives = logprobs.topk(min(MAX_LOGPROBS, logits.shape[1])).indices
    listed = torch.cat([token_ids.long().unsqueeze(1), alternatives], dim=1)
    return listed, logprobs.gather(1, listed).nan_to_num(_LOWEST_LOGPROB).clamp_(min=_LOWEST_LOGPROB)
