"""Draws the tokens of a step, under each slot's own settings."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from radixserve.engine.requests.choice import Choice
from radixserve.engine.sampling.logits_processors import ProcessedRow, process_logits
from radixserve.engine.sampling.logprobs import Scores, score
from radixserve.engine.sampling.rejection import judge_draft
from radixserve.engine.scheduler.draft_tree import DraftTree
from radixserve.engine.types.params import MIN_TEMPERATURE
from radixserve.kernels.interface import Backend, SamplingState
from radixserve.kernels.transfer import Download, upload, upload_indices


class SampleRow(NamedTuple):
    """A place to draw at: after a choice's tokens, and then some drafted ones."""

    choice: Choice
    drafted: Sequence[int] = ()
    is_probe: bool = False

    @classmethod
    def for_tree(cls, choice: Choice, draft: DraftTree) -> list["SampleRow"]:
        nodes = [
            cls(choice, [draft.token_ids[step] for step in path], node >= draft.num_candidates)
            for node, path in enumerate(draft.paths)
        ]
        return [cls(choice), *nodes]


class Sample(NamedTuple):
    token_id: int
    scores: Scores | None


class PendingSamples:
    """A step's tokens, which may still be on the device."""

    def __init__(self, download: Download, scored_rows: Sequence[int]) -> None:
        self._download = download
        self._scored_rows = scored_rows

    @classmethod
    def empty(cls) -> "PendingSamples":
        return cls(Download(torch.empty(0)), ())

    def read(self) -> list[Sample]:
        token_ids, *columns = self._download.read()
        scores = dict(zip(self._scored_rows, map(Scores, *columns), strict=True)) if columns else {}
        return [Sample(token_id, scores.get(row)) for row, token_id in enumerate(token_ids)]


class Sampler:
    def __init__(self, backend: Backend, num_slots: int, keep_last_tokens: bool) -> None:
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

    def draw(self, logits: Tensor, slots: Sequence[int], positions: Sequence[int]) -> Tensor:
        """A token per row, with no logits processor applied."""
        return self._backend.sample(
            logits, self._state, *upload_indices([slots, positions], self._backend.device).unbind()
        )

    def sample(self, logits: Tensor, rows: Sequence[SampleRow]) -> PendingSamples:
        """Draw a token for each row of `logits`, which is edited in place."""
        device = self._backend.device
        scored = [index for index, row in enumerate(rows) if row.choice.request.params.logprobs is not None]
        if scored:
            scored_rows = upload_indices(scored, device)
            unedited_logits = logits[scored_rows]
        processed = [
            _processed_row(index, row)
            for index, row in enumerate(rows)
            if row.choice.request.edits_logits and not row.is_probe
        ]
        if processed:
            process_logits(logits, processed)

        slots = [row.choice.slot for row in rows]
        token_ids = self.draw(logits, slots, [row.choice.length + len(row.drafted) for row in rows])
        for index, row in enumerate(rows):
            if row.choice.request.params.draft and (verdict := _verdict(row, logits[index])) is not None:
                token_ids[index] = verdict
        if self.last_tokens is not None:
            self.last_tokens[upload_indices(slots, device)] = token_ids
        scores = score(unedited_logits, token_ids[scored_rows]) if scored else ()
        return PendingSamples(Download(token_ids, *scores), scored)


def _processed_row(index: int, row: SampleRow) -> ProcessedRow:
    choice, processors = row.choice, row.choice.request.processors
    tail = [*choice.reply_tail(processors.longest_bad_phrase), *row.drafted]
    return ProcessedRow(
        index,
        processors,
        choice.request.distinct_prompt_ids,
        choice.token_counts.after(row.drafted) if choice.token_counts else None,
        processors.banned_tokens(tail, choice.num_generated_tokens + len(row.drafted)),
        choice.matcher.allowed_tokens(row.drafted) if choice.matcher else None,
    )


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
