"""Draws the tokens of a step, under each slot's own settings."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from radixserve.engine.choice import Choice
from radixserve.engine.runner.transfer import Download, upload, upload_indices
from radixserve.engine.sampling.logprobs import Scores, score
from radixserve.engine.sampling.rules import RuledRow, apply_rules
from radixserve.kernels.interface import Backend, SamplingState

# Below this, sampling is greedy for all purposes, and dividing by the temperature could overflow.
_MIN_TEMPERATURE = 1e-5


class Sample(NamedTuple):
    token_id: int
    scores: Scores | None


class PendingSamples:
    """A step's tokens, which may still be on the device."""

    def __init__(self, download: Download, scored_rows: Sequence[int]) -> None:
        self._download = download
        self._scored_rows = scored_rows

    def read(self) -> list[Sample]:
        token_ids, *columns = self._download.read()
        scores = dict(zip(self._scored_rows, map(Scores, *columns), strict=True)) if columns else {}
        return [Sample(token_id, scores.get(row)) for row, token_id in enumerate(token_ids)]


class Sampler:
    def __init__(self, backend: Backend[Any, Any], num_slots: int, keep_last_tokens: bool) -> None:
        def column(dtype: torch.dtype) -> Tensor:
            return torch.zeros(num_slots, dtype=dtype, device=backend.device)

        self._backend = backend
        self._state = SamplingState(
            temperature=column(torch.float32),
            top_k=column(torch.int32),
            top_p=column(torch.float32),
            min_p=column(torch.float32),
            seed=column(torch.int64),
        )
        # Each slot's latest token, for the next step to use before the host has read it.
        self.last_tokens = column(torch.int32) if keep_last_tokens else None

    def reset_slots(self, choices: Sequence[Choice]) -> None:
        if not choices:
            return
        slots = upload_indices([choice.slot for choice in choices], self._backend.device)
        params = [choice.request.params for choice in choices]
        temperatures = np.array([each.temperature for each in params], np.float32)
        columns = {
            "temperature": np.where(temperatures < _MIN_TEMPERATURE, np.float32(0), temperatures),
            "top_k": np.array([each.top_k for each in params], np.int32),
            "top_p": np.array([each.top_p for each in params], np.float32),
            "min_p": np.array([each.min_p for each in params], np.float32),
            "seed": np.array([choice.seed for choice in choices], np.int64),
        }
        for name, values in columns.items():
            getattr(self._state, name)[slots] = upload(values, self._backend.device)

    def sample(self, logits: Tensor, choices: Sequence[Choice]) -> PendingSamples:
        """Draw each choice's next token from its row of `logits`, which is edited in place."""
        device = self._backend.device
        scored = [row for row, choice in enumerate(choices) if choice.request.params.logprobs is not None]
        if scored:
            scored_rows = upload_indices(scored, device)
            unedited_logits = logits[scored_rows]
        if ruled := [
            _ruled_row(row, choice) for row, choice in enumerate(choices) if choice.request.has_rules
        ]:
            apply_rules(logits, ruled)

        slots = upload_indices([choice.slot for choice in choices], device)
        positions = upload_indices([choice.length for choice in choices], device)
        token_ids = self._backend.sample(logits, self._state, slots, positions)
        if self.last_tokens is not None:
            self.last_tokens[slots] = token_ids
        scores = score(unedited_logits, token_ids[scored_rows]) if scored else ()
        return PendingSamples(Download(token_ids, *scores), scored)


def _ruled_row(row: int, choice: Choice) -> RuledRow:
    allowed_tokens = choice.matcher.allowed_tokens() if choice.matcher else None
    return RuledRow(row, choice.request.rules, choice.token_ids, choice.num_prompt_tokens, allowed_tokens)
