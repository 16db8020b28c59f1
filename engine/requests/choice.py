"""One reply to a request: its tokens, its text and how it ends."""

import hashlib
from collections import deque
from collections.abc import Iterable
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from radixserve.engine.lora.pool import AdapterLease
from radixserve.engine.multimodal.prompt_images import PromptImages, mark_images
from radixserve.engine.requests.request import ReplySoFar, Request
from radixserve.engine.sampling.beam_search import BeamSearch, Candidates
from radixserve.engine.sampling.logprobs import Scores
from radixserve.engine.sampling.matcher import MAX_RETOKENIZED_TOKENS, Constraint, Jump
from radixserve.engine.scheduler.sequence import Sequence
from radixserve.engine.scheduler.status import SequenceStatus
from radixserve.engine.text.text_stream import TextStream
from radixserve.engine.text.tokenizer import Tokenizer
from radixserve.engine.types.outputs import ChoiceDelta, FinishReason, TokenLogprob

_MAX_CHARACTER_BYTES = 4


class Choice(Sequence):
    """All that changes while a request is served is here. The `Request` itself never does."""

    def __init__(
        self, request: Request, index: int, tokenizer: Tokenizer, adapter: AdapterLease | None = None
    ) -> None:
        super().__init__(
            list(request.prompt_ids),
            request.max_length,
            request.salt,
            request.tenant,
            request.params.priority,
        )
        self.request = request
        self.index = index
        self.images: PromptImages | None = None
        if request.images and request.image_encoder:
            self.images = PromptImages(request.images, request.image_encoder, request.salt)
            self.has_slow_inputs = True
        self.adapter, self.has_adapter = adapter, adapter is not None
        key = hashlib.blake2b(f"{request.seed} {index}".encode(), digest_size=8)
        self.seed = int.from_bytes(key.digest(), signed=True)
        self.boundaries, self.layout = request.boundaries, request.layout
        self.is_whole = request.pooling is not None and request.pooling.is_whole
        self.vector: NDArray[np.float32] | None = None
        self.search: BeamSearch | None = None  # which all the beams of a request share
        self.candidates: Candidates | None = None  # of a beam that waits for the others
        if request.beams:
            self.search = BeamSearch(
                request.beams, request.ending_token_ids, self.max_length - len(self.token_ids)
            )
        # The device counts the tokens that it draws, for the penalties. These it has yet to add or take off.
        self.count_changes: list[tuple[int, int]] = []
        self.finish_reason: FinishReason | None = None
        self.first_token_time: float | None = None
        self.num_pinned_tokens = 0
        self.num_accepted_drafts = self.num_rejected_drafts = 0
        self.prompt_logprobs: list[TokenLogprob] | None = None
        if index == 0 and request.params.prompt_logprobs is not None:
            first = self.token_ids[0]
            self.prompt_logprobs = [TokenLogprob(first, tokenizer.token_bytes(first), None)]
            self.record_prompt_scores(0, [])
        self._tokenizer = tokenizer
        prompt_tail = b"" if request.matcher else tokenizer.join_bytes(self.token_ids[-_MAX_CHARACTER_BYTES:])
        self._text = TextStream(request.stop_strings, prompt_tail)
        self._delta = ChoiceDelta(index)
        self._num_predicted = 0  # of the reply's first tokens, as far as they have been compared
        # Logprobs wait, with the offset of their token's text, until it is known that no stop trims it.
        self._held_logprobs: deque[tuple[int, TokenLogprob]] = deque()
        # SentencePiece puts a space before a text's first word, and a decoder's reply is a text of its own.
        self._drops_space = request.encoder_input is not None and not tokenizer.is_byte_level
        self._num_repeated_characters = 0  # that an earlier engine has sent already
        if request.replies_so_far:
            self._replay(request.replies_so_far[index])

    @cached_property
    def matcher(self) -> Constraint | None:
        """Copied on first use, so that a request with a thousand choices doesn't pay for all in one step."""
        return self.request.matcher.copy() if self.request.matcher else None

    @property
    def num_generated_tokens(self) -> int:
        return len(self.token_ids) - self.num_prompt_tokens

    @property
    def is_live(self) -> bool:
        """Whether it takes more tokens. One that has just ended keeps its slot until the step is over."""
        return not self.finish_reason and self.status is not SequenceStatus.FINISHED

    def branch(self, index: int, token_ids: list[int]) -> "Choice":
        """Another beam or reply of the same search."""
        other = Choice(self.request, index, self._tokenizer, self.adapter)
        other.token_ids, other.search = token_ids.copy(), self.search
        other.num_cached_tokens, other.admission_time = self.num_cached_tokens, self.admission_time
        return other

    def reply_tail(self, num_tokens: int) -> list[int]:
        return self.token_ids[max(self.num_prompt_tokens, len(self.token_ids) - num_tokens) :]

    def follows_prediction(self) -> bool:
        """Whether the reply so far is the start of the caller's prediction or draft."""
        predicted, length = self.request.predicted_ids, self.num_generated_tokens
        while self._num_predicted < min(length, len(predicted)):
            if predicted[self._num_predicted] != self.token_ids[self.num_prompt_tokens + self._num_predicted]:
                break
            self._num_predicted += 1
        return self._num_predicted == length

    def is_ready(self, num_cached: int) -> bool:
        if self.images is None or self.images.request(num_cached):
            return True
        self.failure = self.images.failure
        return False

    def acquire_adapter(self) -> bool:
        if self.adapter is None or self.adapter.pool.acquire(self.adapter):
            return True
        self.failure = self.adapter.failure
        return False

    def adapter_slots(self, start: int, stop: int) -> list[int]:
        return self.adapter.slots(start, stop) if self.adapter else [-1] * (stop - start)

    def cache_keys(self, start: int, stop: int) -> list[int]:
        keys = self.token_ids[start:stop]
        if self.images and start < self.num_prompt_tokens:
            mark_images(keys, start, self.request.images)
        if self.adapter:
            self.adapter.use.mark(keys, start)
        return keys

    def record_prompt_scores(self, start: int, scores: list[Scores]) -> None:
        """Take the scores of the prompt tokens that follow positions `start` onwards."""
        assert self.prompt_logprobs is not None
        count = self.request.params.prompt_logprobs or 0
        for each in scores[len(self.prompt_logprobs) - 1 - start :]:  # a preemption repeats some
            self.prompt_logprobs.append(each.entry(count, self._tokenizer.token_bytes))
        is_done = len(self.prompt_logprobs) == self.num_prompt_tokens
        self.num_scored_tokens = None if is_done else len(self.prompt_logprobs) - 1

    def accept(self, token_id: int, scores: Scores | None, follows_draft: bool = False) -> int | None:
        """Append a sampled token, and any that a grammar then forces.

        If that retokenizes tokens, returns the position of the first that changed.
        """
        if len(self.token_ids) >= self.max_length:  # only the prompt was asked about
            self._finish("length")
            return None
        if scores and token_id not in self.request.ending_token_ids:
            entry = scores.entry(self.request.params.logprobs or 0, self._tokenizer.token_bytes)
            self._held_logprobs.append((self._text.num_decoded, entry))
        self._append(token_id, self._bytes_shown(token_id))
        if follows_draft:
            self.recount([token_id], 1)
        # Forced tokens have no logprobs, so a request that wants them takes each token at a step.
        if self.matcher and not self.finish_reason and not scores:
            return self._jump_forward(self.matcher)
        return None

    def accept_all(self, token_ids: list[int], scores: list[Scores] | None) -> None:
        """Append the tokens of several passes, up to any that ends the reply. It must have no grammar."""
        request = self.request
        may_end = len(self.token_ids) + len(token_ids) >= self.max_length or request.params.stop
        if scores or may_end or not request.ending_token_ids.isdisjoint(token_ids):
            for index, token_id in enumerate(token_ids):
                if not self.finish_reason:
                    self.accept(token_id, scores[index] if scores else None)
            return
        self.token_ids += token_ids
        self._delta.token_ids += token_ids
        if request.params.skip_special_tokens and not self._tokenizer.special_ids.isdisjoint(token_ids):
            token_ids = [each for each in token_ids if each not in self._tokenizer.special_ids]
        self._delta.decoded_text += self._text.push(self._tokenizer.join_bytes(token_ids))

    def take_delta(self) -> ChoiceDelta:
        delta, self._delta = self._delta, ChoiceDelta(self.index)
        if self._drops_space and delta.decoded_text:
            delta.decoded_text, self._drops_space = delta.decoded_text.removeprefix(" "), False
        if num_repeated := self._num_repeated_characters:
            text, delta.extra_prefix = delta.text, ""
            delta.decoded_text = text[num_repeated:]
            self._num_repeated_characters = max(0, num_repeated - len(text))
        if self.request.params.logprobs is not None:
            delta.logprobs = []
            release_all = self.finish_reason and not self._text.stopped
            held = self._held_logprobs
            while held and (release_all or held[0][0] < self._text.num_released):
                delta.logprobs.append(held.popleft()[1])
        return delta

    def _replay(self, reply: ReplySoFar) -> None:
        self.token_ids += reply.token_ids
        self.finish_reason = reply.finish_reason
        if self.finish_reason:
            return
        for token_id in reply.token_ids:
            self._delta.decoded_text += self._push(token_id, self._bytes_shown(token_id), may_stop=False)
            if self.matcher:
                self.matcher.consume(token_id)
        self._delta.num_replaced_tokens = reply.num_withdrawn_tokens
        self._num_repeated_characters = reply.num_sent_characters

    def _bytes_shown(self, token_id: int) -> bytes:
        is_hidden = self.request.params.skip_special_tokens and token_id in self._tokenizer.special_ids
        return b"" if is_hidden else self._tokenizer.token_bytes(token_id)

    def _append(self, token_id: int, new_bytes: bytes) -> None:
        self.token_ids.append(token_id)
        self._delta.token_ids.append(token_id)
        if self.matcher:
            self.matcher.consume(token_id)
        if token_id in self.request.ending_token_ids:
            if self.request.params.include_stop_str_in_output:
                self._delta.decoded_text += self._text.push(new_bytes, may_stop=False)
            self._finish("stop")
            return
        may_stop = self.num_generated_tokens > self.request.params.min_tokens
        self._delta.decoded_text += self._push(token_id, new_bytes, may_stop)
        if self._text.stopped:
            self._delta.stop_string = self._text.stop_string
            self._finish("length" if self.matcher and self._stop_breaks_shape(self.matcher) else "stop")
        elif self.matcher and self.matcher.is_complete:
            self._finish("stop")
        elif len(self.token_ids) >= self.max_length:
            self._finish("length")

    def _push(self, token_id: int, new_bytes: bytes, may_stop: bool) -> str:
        mark = "" if new_bytes else self.request.stop_strings.marks.get(token_id, "")
        return self._text.push(new_bytes, may_stop, mark)

    def _stop_breaks_shape(self, matcher: Constraint) -> bool:
        """A shaped reply that ends with "stop" is promised to be whole."""
        start, tail, num_cut = len(self.token_ids), b"", self._text.num_cut_bytes
        while len(tail) < num_cut:
            start -= 1
            tail = self._bytes_shown(self.token_ids[start]) + tail
        return not matcher.could_end_with(len(self.token_ids) - start, tail[: len(tail) - num_cut])

    def _jump_forward(self, matcher: Constraint) -> int | None:
        jump = matcher.find_jump(self.reply_tail(MAX_RETOKENIZED_TOKENS))
        first_changed = len(self.token_ids) - jump.num_replaced
        if jump.num_replaced and first_changed + len(jump.token_ids) > self.max_length:
            # A new spelling that is cut short might not even cover the text already sent.
            jump = matcher.find_jump([])
        num_seen_bytes = self._retract(matcher, jump)
        self.recount(jump.token_ids, 1)
        for token_id in jump.token_ids:
            shown = self._bytes_shown(token_id)
            self._append(token_id, shown[num_seen_bytes:])
            if num_seen_bytes:
                self._delta.extra_prefix, self._delta.decoded_text = self._delta.text, ""
            num_seen_bytes = max(0, num_seen_bytes - len(shown))
            if self.finish_reason:
                break
        return first_changed if jump.num_replaced else None

    def _retract(self, matcher: Constraint, jump: Jump) -> int:
        """Take back the tokens that a jump retokenizes, and return the size of their text."""
        if not jump.num_replaced:
            return 0
        replaced = self.token_ids[-jump.num_replaced :]
        del self.token_ids[-jump.num_replaced :]
        matcher.roll_back(jump.num_replaced)
        self.recount(replaced, -1)
        self._num_predicted = min(self._num_predicted, self.num_generated_tokens)
        self._delta.num_replaced_tokens += max(0, jump.num_replaced - len(self._delta.token_ids))
        del self._delta.token_ids[-jump.num_replaced :]
        return len(self._tokenizer.join_bytes(replaced))

    def recount(self, token_ids: Iterable[int], change: int) -> None:
        if self.request.processors.has_penalty:
            self.count_changes += [(token_id, change) for token_id in token_ids]

    def _finish(self, reason: FinishReason) -> None:
        if (rules := self.request.rules) and len(self.token_ids) - self.request.decoder_start - 1 in dict(
            rules.forced
        ):
            reason = "length"  # the end was forced on it
        self.finish_reason = self._delta.finish_reason = reason
        self._delta.decoded_text += self._text.flush()
