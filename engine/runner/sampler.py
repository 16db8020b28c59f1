"""Draws the tokens of a step, under each slot's own settings."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from radixserve.engine.requests.choice import Choice
from radixserve.engine.runner.logit_editor import Edits, LogitEditor, SampleRow
from radixserve.engine.sampling.logprobs import Scores, score
from radixserve.engine.sampling.rejection import judge_draft
from radixserve.engine.types.params import MIN_TEMPERATURE
from radixserve.kernels.interface import Backend, SamplingState
from radixserve.kernels.transfer import Download, upload, upload_indices


class Sample(NamedTuple):
    token_id: int
    scores: Scores | None


class Draws(NamedTuple):
    """The rows of a pass, with what drawing at them needs on the device."""

    rows: Sequence[SampleRow]
    slots: Tensor
    positions: Tensor
    edits: Edits | None
    scored: list[int]  # the rows that want logprobs
    scored_rows: Tensor | None
    judged: list[int]  # the rows that have a caller's draft
    ruled: list[int]  # and those that have `DecodingRules`


class PendingSamples:
    """A step's tokens, which may still be on the device."""

    def __init__(self, passes: Sequence[Sequence[Tensor]] = (), scored_rows: Sequence[int] = ()) -> None:
        """Each pass has what `Sampler.sample` gave."""
        columns = passes[0] if len(passes) == 1 else map(torch.cat, zip(*passes, strict=True))
        self._download = Download(*columns)
        self._scored_rows = scored_rows

    def read(self) -> tuple[list[int], dict[int, list[Scores]]]:
        """Every row's token, pass after pass, and each scored row's scores."""
        token_ids, *columns = self._download.read() or [[]]
        scores, count = [*map(Scores, *columns)] if columns else [], len(self._scored_rows)
        return token_ids, {row: scores[index::count] for index, row in enumerate(self._scored_rows)}


class ReadSamples(NamedTuple):
    """A step's tokens, pass after pass, if the host has them already."""

    token_ids: list[int]

    def read(self) -> tuple[list[int], dict[int, list[Scores]]]:
        return self.token_ids, {}


class Sampler:
    def __init__(self, backend: Backend, num_slots: int, vocab_size: int, keep_last_tokens: bool) -> None:
        def column(dtype: torch.dtype) -> Tensor:
            return torch.zeros(num_slots, dtype=dtype, device=backend.device)

        self._backend = backend
        self._editor = LogitEditor(backend, num_slots, vocab_size)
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
        temperatures = [each.temperature or 0 for each in params]
        columns: dict[str, NDArray[Any]] = {
            "temperature": np.array([t if t >= MIN_TEMPERATURE else 0 for t in temperatures], np.float32),
            "top_k": np.array([each.top_k for each in params], np.int32),
            "top_p": np.array([each.top_p for each in params], np.float32),
            "min_p": np.array([each.min_p for each in params], np.float32),
            "seed": np.array([choice.seed for choice in choices], np.int64),
        }
        for name, values in columns.items():
            getattr(self._state, name)[slots] = upload(values, self._backend.device)
        self._editor.reset_slots(choices, slots)

    def draw(self, logits: Tensor, slots: Sequence[int], positions: Sequence[int]) -> Tensor:
        """A token per row, with no logits processor applied."""
        return self.draw_at(logits, *upload_indices([slots, positions], self._backend.device).unbind())

    def draw_at(self, logits: Tensor, slots: Tensor, positions: Tensor) -> Tensor:
        return self._backend.sample(logits, self._state, slots, positions)

    def prepare(self, rows: Sequence[SampleRow]) -> Draws:
        """The replies of the choices that read theirs must be up to date."""
        device, params = self._backend.device, [row.choice.request.params for row in rows]
        columns = [row.choice.slot for row in rows], [row.length + len(row.drafted) for row in rows]
        slots, positions = upload_indices(columns, device).unbind()
        scored = [index for index, each in enumerate(params) if each.logprobs is not None]
        judged = [index for index, each in enumerate(params) if each.draft]
        ruled = [index for index, row in enumerate(rows) if row.choice.request.rules]
        edits = self._editor.prepare(rows, slots, positions)
        return Draws(
            rows,
            slots,
            positions,
            edits,
            scored,
            upload_indices(scored, device) if scored else None,
            judged,
            ruled,
        )

    def sample(self, logits: Tensor, draws: Draws) -> list[Tensor]:
        """A token for each row of `logits`, which is edited in place, and then the scored rows' `Scores`."""
        unedited_logits = None if draws.scored_rows is None else logits[draws.scored_rows]
        if draws.edits:
            self._editor.apply(logits, draws.edits)
        for index in draws.ruled:
            choice = draws.rows[index].choice
            assert choice.request.rules is not None
            choice.request.rules.apply(logits[index], choice.token_ids[choice.request.decoder_start :])
        token_ids = self.draw_at(logits, draws.slots, draws.positions)
        for index in draws.judged:
            if (verdict := _verdict(draws.rows[index], logits[index])) is not None:
                token_ids[index] = verdict
        if draws.edits:
            self._editor.count(token_ids, draws.edits)
        if self.last_tokens is not None:
            self.last_tokens[draws.slots] = token_ids
        if unedited_logits is None:
            return [token_ids]
        return [token_ids, *score(unedited_logits, token_ids[draws.scored_rows])]


def _verdict(row: SampleRow, logits: Tensor) -> int | None:
    """The caller's draft is judged here, not in the verifier, so that how much was drafted can't matter."""
    choice, params = row.choice, row.choice.request.params
    draft = params.draft
    if not draft or (not draft.distributions and draft.acceptance_threshold is None):
        return None
    start, stop = choice.num_generated_tokens, choice.num_generated_tokens + len(row.drafted)
    if stop >= len(draft.token_ids) or not choice.follows_prediction():
        return None
    if list(row.drafted) != list(draft.token_ids[start:stop]):
        return None
    return judge_draft(logits.cpu().numpy(), params, draft, stop, choice.seed)
