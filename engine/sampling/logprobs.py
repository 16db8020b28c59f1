"""Log-probabilities of chosen tokens and of their likeliest alternatives."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from radixserve.engine.types.outputs import TokenLogprob
from radixserve.engine.types.params import MAX_LOGPROBS

_LOWEST_LOGPROB = -9999.0


class Scores(NamedTuple):
    """For one position: the chosen token first, then the alternatives from the likeliest down."""

    token_ids: Sequence[int]
    logprobs: Sequence[float]

    def entry(self, num_alternatives: int, token_bytes: Callable[[int], bytes]) -> TokenLogprob:
        pairs = list(zip(self.token_ids, self.logprobs, strict=True))
        (token_id, logprob), *others = pairs[: 1 + num_alternatives]
        alternatives = tuple(TokenLogprob(other, token_bytes(other), score) for other, score in others)
        return TokenLogprob(token_id, token_bytes(token_id), logprob, alternatives)


def score(logits: Tensor, token_ids: Tensor) -> tuple[Tensor, Tensor]:
    """The fields of `Scores`, a row per row of `logits`."""
    logprobs = logits.log_softmax(dim=1)
    # Always as many as anyone may ask for, so that the order of ties doesn't depend on the neighbours.
    alternatives = logprobs.topk(min(MAX_LOGPROBS, logits.shape[1])).indices
    listed = torch.cat([token_ids.long().unsqueeze(1), alternatives], dim=1)
    return listed, logprobs.gather(1, listed).nan_to_num(_LOWEST_LOGPROB).clamp_(min=_LOWEST_LOGPROB)
