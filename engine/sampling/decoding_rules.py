"""What the generation config of an encoder-decoder model demands of each next token."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from torch import Tensor

from radixserve.kernels.transfer import upload_indices


@dataclass(frozen=True)
class Timestamps:
    """Whisper's: a reply starts with one, they come in pairs between texts, and they never go back."""

    first_id: int  # all later ids are timestamps, and the one before asks for none
    end_of_text: int  # all earlier ids are text
    latest_start: int | None

    def apply(self, logits: Tensor, reply: Sequence[int]) -> None:
        first, stamps = self.first_id, [each for each in reply if each >= self.first_id]
        is_stamp = [True, *(each >= first for each in reply[-2:])][-2:]
        logits[first - 1] = -math.inf
        if not reply:
            logits[:first] = -math.inf
            if self.latest_start is not None:
                logits[first + self.latest_start + 1 :] = -math.inf
        elif is_stamp == [True, True]:
            logits[first:] = -math.inf
        elif is_stamp == [False, True]:
            logits[: self.end_of_text] = logits[first : stamps[-1]] = -math.inf
        elif stamps:
            logits[first : stamps[-1] + 1] = -math.inf
        # Together, the timestamps may outweigh the likeliest text.
        logits[:first].masked_fill_(logits[first:].logsumexp(0) > logits[:first].max(), -math.inf)


@dataclass(frozen=True)
class DecodingRules:
    """Lengths count the decoder's tokens, of which the first `num_given` are its prompt."""

    num_given: int
    no_repeat_ngram_size: int = 0
    min_length: int = 0
    ending_ids: tuple[int, ...] = ()
    suppressed: tuple[int, ...] = ()
    suppressed_first: tuple[int, ...] = ()
    first_choices: tuple[int, ...] = ()  # if any, the only ones that may come first
    forced: tuple[tuple[int, int], ...] = ()  # a length, and the token that follows it
    timestamps: Timestamps | None = None

    def apply(self, logits: Tensor, token_ids: Sequence[int]) -> None:
        """Edit one row in place. A forced token gets 0, which beam search takes as its logprob."""
        is_first, size = len(token_ids) == self.num_given, self.no_repeat_ngram_size
        if (forced := dict(self.forced).get(len(token_ids))) is not None:
            logits.fill_(-math.inf)[forced] = 0
            return
        banned = [*self.suppressed, *(self.suppressed_first if is_first else ())]
        banned += self.ending_ids if len(token_ids) < self.min_length else ()
        if size:
            tail = token_ids[len(token_ids) - size + 1 :]
            starts = range(len(token_ids) - size + 1)
            banned += [token_ids[at + size - 1] for at in starts if token_ids[at : at + size - 1] == tail]
        if banned:
            logits.index_fill_(0, upload_indices(banned, logits.device).long(), -math.inf)
        if is_first and self.first_choices:
            choices = upload_indices(self.first_choices, logits.device)
            kept = logits[choices]
            logits.fill_(-math.inf)[choices] = kept
        if self.timestamps:
            self.timestamps.apply(logits, token_ids[self.num_given :])
