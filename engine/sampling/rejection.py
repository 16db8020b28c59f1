"""Rejection sampling and lossy acceptance of a draft that the caller supplied."""

import numpy as np
from numpy.typing import NDArray

from radixserve.engine.types.params import MIN_TEMPERATURE, Draft, SamplingParams


def judge_draft(
    logits: NDArray[np.float32], params: SamplingParams, draft: Draft, index: int, seed: int
) -> int | None:
    """The token for position `index` of a reply that has followed the draft so far.

    None leaves it to ordinary sampling. With distributions and no threshold, the token is distributed
    exactly as the target's own, provided that the draft was drawn from those distributions.
    """
    token_id = draft.token_ids[index]
    proposal = draft.distributions[index] if draft.distributions else {token_id: 1.0}
    threshold = draft.acceptance_threshold
    if threshold is not None and _softmax(logits)[token_id] >= threshold * proposal[token_id]:
        return token_id
    if not draft.distributions or (params.temperature or 0) < MIN_TEMPERATURE:
        return None

    random = np.random.default_rng([seed % 2**64, index])
    target = _filtered(_softmax(logits, params.temperature or 1), params)
    if random.random() * proposal[token_id] < target[token_id]:
        return token_id
    target[list(proposal)] -= list(proposal.values())
    residual = target.clip(min=0)
    return int(random.choice(len(residual), p=residual / residual.sum())) if residual.sum() > 0 else None


def _softmax(logits: NDArray[np.float32], temperature: float = 1) -> NDArray[np.float64]:
    weights = np.exp((logits.astype(np.float64) - logits.max()) / temperature)
    return np.asarray(weights / weights.sum())


def _filtered(probabilities: NDArray[np.float64], params: SamplingParams) -> NDArray[np.float64]:
    """The distribution that the sampling kernels draw from."""
    ranked = np.sort(probabilities)[::-1]
    ranked = ranked[ranked >= ranked[(params.top_k or len(ranked)) - 1]]
    top_p = 1 if params.top_p is None else params.top_p
    last = min(int(np.searchsorted(ranked.cumsum(), top_p * ranked.sum())), len(ranked) - 1)
    kept = np.where(probabilities >= max(ranked[last], (params.min_p or 0) * ranked[0]), probabilities, 0)
    return np.asarray(kept / kept.sum())
