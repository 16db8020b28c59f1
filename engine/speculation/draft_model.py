"""A smaller model drafts for the target, with a KV cache and a scheduler of its own."""

from collections.abc import Callable, Sequence

from torch import Tensor

from radixserve.engine.requests.choice import Choice
from radixserve.engine.runner.forward import ForwardPass
from radixserve.engine.scheduler.batch import ScheduledRequests
from radixserve.engine.scheduler.draft_tree import DraftTree
from radixserve.engine.scheduler.scheduler import Scheduler
from radixserve.engine.scheduler.sequence import Sequence as ScheduledSequence
from radixserve.engine.scheduler.status import SequenceStatus
from radixserve.engine.speculation.drafter import Drafter

Draw = Callable[[Tensor, Sequence[int], Sequence[int]], Tensor]  # logits, slots, positions
_MAX_NODES = 7
_MAX_STEP_BUDGETS = 4
# A grammar's jumps may retokenize the end of a reply. Missing one that reaches further only spoils drafts.
_UNCERTAIN_TOKENS = 32


class _Shadow(ScheduledSequence):
    """A choice as the draft model has it. A finished draft leaves it nothing to compute."""

    def __init__(self, choice: Choice) -> None:
        super().__init__(list(choice.token_ids), choice.max_length, choice.salt)
        self.choice = choice
        self.num_certain_tokens = 0  # those that need no comparing with the choice's again
        self.draft: list[int] = []
        self.num_nodes = 0  # how long the draft is to be


class DraftModelDrafter(Drafter):
    """Draws with the target's own noise, so the two agree far more often than two free samples would.

    It reads a choice's text only when asked for a draft, so it costs nothing while drafting is off.
    """

    def __init__(
        self, forward: ForwardPass, max_batch_tokens: int, max_length: int, draw: Draw, max_nodes: int | None
    ) -> None:
        self.max_nodes = max_nodes or _MAX_NODES
        self._forward = forward
        self._scheduler: Scheduler[_Shadow] = Scheduler(
            forward.kv_store.new_cache(), max_batch_tokens, forward.kv_store.num_slots
        )
        self._max_length = max_length
        self._draw = draw
        self._shadows: dict[Choice, _Shadow] = {}

    def propose(self, choices: Sequence[Choice], max_nodes: int) -> list[DraftTree]:
        try:
            return self._propose(choices, max_nodes)
        except BaseException:  # neither its page counts nor its KV can be trusted now
            store, budget = self._forward.kv_store, self._scheduler.max_batch_tokens
            self._scheduler, self._shadows = Scheduler(store.new_cache(), budget, store.num_slots), {}
            raise

    def _propose(self, choices: Sequence[Choice], max_nodes: int) -> list[DraftTree]:
        readable = dict.fromkeys(choice for choice in choices if self._can_read(choice, max_nodes))
        for choice in self._shadows.keys() - readable.keys():
            self._scheduler.finish(self._shadows.pop(choice))
        for choice in readable:
            self._catch_up(choice, min(max_nodes, choice.max_length - len(choice.token_ids)))
        # A long prompt is read over several calls, so that the target's streams don't stall for it.
        budget = _MAX_STEP_BUDGETS * self._scheduler.max_batch_tokens
        while budget > 0 and (num_tokens := self._step()):
            budget -= num_tokens
        return [DraftTree.chain(self._shadows[c].draft if c in self._shadows else []) for c in choices]

    def _can_read(self, choice: Choice, max_nodes: int) -> bool:
        shadow = self._shadows.get(choice)
        unread = choice.token_ids[shadow.num_certain_tokens if shadow else 0 :]
        vocab_size = self._forward.model.config.vocab_size
        return len(choice.token_ids) + max_nodes <= self._max_length and max(unread) < vocab_size

    def _catch_up(self, choice: Choice, num_nodes: int) -> None:
        shadow = self._shadows.get(choice)
        if shadow is None or shadow.status is SequenceStatus.FINISHED:
            shadow = self._shadows[choice] = _Shadow(choice)
            self._scheduler.add(shadow)
        agreed, most = shadow.num_certain_tokens, min(len(shadow.token_ids), len(choice.token_ids) - 1)
        while agreed < most and shadow.token_ids[agreed] == choice.token_ids[agreed]:
            agreed += 1
        self._scheduler.roll_back(shadow, agreed)
        shadow.token_ids[agreed:] = choice.token_ids[agreed:]
        shadow.draft, shadow.num_nodes = [], num_nodes
        shadow.num_certain_tokens = max(0, len(choice.token_ids) - _UNCERTAIN_TOKENS)

    def _step(self) -> int:
        """Advance every unfinished draft, and return the number of tokens that it took."""
        step = self._scheduler.schedule()
        num_tokens = self._run(step) if step.chunks else 0
        if self._scheduler.waiting:  # the pages of finished drafts may be what another is waiting for
            for shadow in self._shadows.values():
                if len(shadow.draft) >= shadow.num_nodes:
                    self._scheduler.finish(shadow)
        return num_tokens

    def _run(self, step: ScheduledRequests[_Shadow]) -> int:
        shadows, rows, num_rows = [], [], 0
        for chunk in step.chunks:
            num_rows += chunk.stop - chunk.start
            shadows += chunk.samplers
            rows += [num_rows - 1] * len(chunk.samplers)
        hidden = self._forward.run(step, rows)
        slots, positions = [each.choice.slot for each in shadows], [each.length for each in shadows]
        self._scheduler.advance(step)
        token_ids = self._draw(self._forward.model.logits(hidden), slots, positions).tolist() if rows else []
        for shadow, token_id in zip(shadows, token_ids, strict=True):
            shadow.draft.append(token_id)
            self._scheduler.record_tokens(shadow)
            if len(shadow.draft) < shadow.num_nodes:
                shadow.token_ids.append(token_id)
        return num_rows
