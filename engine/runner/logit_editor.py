"""Keeps each slot's penalties, biases and bans on the device, and applies them with the grammars' masks."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from radixserve.engine.requests.choice import Choice
from radixserve.engine.sampling.matcher import fill_masks
from radixserve.engine.scheduler.draft_tree import DraftTree
from radixserve.kernels.interface import (
    BAN,
    IN_PROMPT,
    MIN_LENGTH,
    OCCURRENCE,
    Backend,
    EditedRows,
    LogitEdits,
)
from radixserve.kernels.transfer import upload, upload_indices

Entries = tuple[int, "Sequence[int] | NDArray[np.int64]", Any]  # a row, some token ids, and their amounts


class SampleRow(NamedTuple):
    """A place to draw at: after `length` tokens of a choice, and then some drafted ones."""

    choice: Choice
    length: int
    drafted: Sequence[int] = ()
    is_probe: bool = False

    @classmethod
    def for_tree(cls, choice: Choice, length: int, draft: DraftTree) -> list["SampleRow"]:
        nodes = [
            cls(choice, length, [draft.token_ids[step] for step in path], node >= draft.num_candidates)
            for node, path in enumerate(draft.paths)
        ]
        return [cls(choice, length), *nodes]


class Edits(NamedTuple):
    """What some rows need, ready on the device."""

    rows: EditedRows
    phrase_ends: Sequence[Entries]
    counted: Tensor | None  # the rows whose tokens count for a penalty, and where their slots' marks start
    occurrences: Tensor | None


class LogitEditor:
    def __init__(self, backend: Backend, num_slots: int, vocab_size: int) -> None:
        self._backend, self._device = backend, backend.device
        self._tables = LogitEdits(
            torch.zeros(num_slots, MIN_LENGTH + 1, dtype=torch.float64, device=self._device),
            torch.empty(num_slots, vocab_size, dtype=torch.int32, device=self._device),
            torch.empty(num_slots, vocab_size, dtype=torch.float32, device=self._device),
        )

    def reset_slots(self, choices: Sequence[Choice], slots: Tensor) -> None:
        settings, marks, biases = [], [], []
        for choice in choices:
            own, prompt_ids = choice.request.processors, choice.request.distinct_prompt_ids
            penalties = own.repetition_penalty, own.frequency_penalty, own.presence_penalty
            settings.append(
                (own.has_marks, bool(own.bias), *penalties, choice.num_prompt_tokens + own.min_tokens)
            )
            choice.count_changes.clear()
            if own.has_marks:
                marks += [
                    (choice.slot, *own.marks),
                    (choice.slot, () if prompt_ids is None else prompt_ids, IN_PROMPT),
                    (choice.slot, choice.token_ids[choice.num_prompt_tokens :], OCCURRENCE),
                ]
            if own.bias:
                biases.append((choice.slot, *own.biases))
        self._tables.settings[slots] = upload(np.array(settings, np.float64), self._device)
        for table, entries in ((self._tables.marks, marks), (self._tables.bias, biases)):
            if entries:
                table.index_fill_(0, upload(np.unique([entry[0] for entry in entries]), self._device), 0)
                _add(table, entries)

    def prepare(self, rows: Sequence[SampleRow], slots: Tensor, positions: Tensor) -> Edits | None:
        """None if no row has anything to edit."""
        edited = {index: row for index, row in enumerate(rows) if row.choice.request.edits_logits}
        if not edited:
            return None
        vocab_size, device = self._tables.marks.shape[1], self._device
        counted, changes, phrase_ends, shaped, depth = [], [], [], {}, 0
        for index, (choice, _, drafted, is_probe) in edited.items():
            own = choice.request.processors
            if own.has_penalty and drafted:
                depth = max(depth, len(drafted))
            elif own.has_penalty:
                counted.append((index, choice.slot * vocab_size))
            if choice.count_changes:
                token_ids, amounts = np.array(choice.count_changes).T
                changes.append((choice.slot, token_ids, OCCURRENCE * amounts))
                choice.count_changes.clear()
            if choice.request.reads_reply and not is_probe:
                if banned := own.phrase_ends([*choice.reply_tail(own.longest_bad_phrase), *drafted]):
                    phrase_ends.append((index, list(banned), BAN))
                if choice.matcher:
                    shaped[index] = choice.matcher, drafted
        _add(self._tables.marks, changes)
        paths = masks = mask_rows = None
        if depth:
            paths = upload_indices([[*row.drafted, *[-1] * depth][:depth] for row in rows], device)
        if shaped:
            places = np.full(len(rows), -1, np.int32)
            places[list(shaped)] = range(len(shaped))
            masks, mask_rows = (
                upload(fill_masks([*shaped.values()], vocab_size), device),
                upload(places, device),
            )
        edited_rows = EditedRows(slots, positions, paths, masks, mask_rows)
        if not counted:
            return Edits(edited_rows, phrase_ends, None, None)
        occurrences = upload_indices([OCCURRENCE] * len(counted), device)
        return Edits(edited_rows, phrase_ends, upload(np.array(counted).T.copy(), device), occurrences)

    def apply(self, logits: Tensor, edits: Edits) -> None:
        self._backend.edit_logits(logits, self._tables, edits.rows)
        _add(logits, edits.phrase_ends)

    def count(self, token_ids: Tensor, edits: Edits) -> None:
        """The tokens that were drawn after no draft are certain to join their replies."""
        if edits.counted is not None and edits.occurrences is not None:
            rows, starts = edits.counted.unbind()
            self._tables.marks.view(-1).index_add_(0, starts + token_ids[rows], edits.occurrences)


def _add(table: Tensor, entries: Sequence[Entries]) -> None:
    if entries:
        dtype = np.float32 if table.is_floating_point() else np.int32
        places = np.concatenate([np.asarray(ids, np.int64) + row * table.shape[1] for row, ids, _ in entries])
        amounts = np.concatenate([np.broadcast_to(each, len(ids)) for _, ids, each in entries]).astype(dtype)
        table.view(-1).index_add_(0, upload(places, table.device), upload(amounts, table.device))
