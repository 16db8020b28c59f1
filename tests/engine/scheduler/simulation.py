"""A scheduler on a fake device."""

from radixserve.engine.scheduler.scheduler import Scheduler
from radixserve.engine.scheduler.sequence import Sequence
from tests.engine.cache.fake_device import FakeDevice, make_cache


def next_token(tokens):
    return hash(tuple(tokens)) % 3


class FakeSequence(Sequence):
    """Unlike its base, it lets a test replace a method."""


class Simulation:
    """Drives a scheduler as the engine does, checking every step on a fake device."""

    def __init__(
        self, num_pages=400, budget=64, slots=8, windows=(None,), reuse=True, late=False, connector=None
    ):
        self.cache = make_cache(num_pages, windows, reuse)
        self.scheduler = Scheduler(self.cache, budget, slots, connector)
        self.device, self.late = FakeDevice(self.cache), late
        self.live, self.unread, self.last_tokens, self.num_computed = [], [], {}, 0

    def add(self, prompt, num_new, n=1, salt=0, tenant="", priority=0):
        group = [FakeSequence(list(prompt), len(prompt) + num_new, salt, tenant, priority) for _ in range(n)]
        group[0].forks = group[1:]
        self.scheduler.add(group[0])
        self.live += group
        return group

    def cancel(self, group):
        for sequence in group:
            self.scheduler.finish(sequence)
        self.live = [sequence for sequence in self.live if sequence not in group]

    def step(self):
        oldest = self.scheduler.running[:1] or list(self.scheduler.waiting)[:1]
        are_equals = len({(each.tenant, each.priority) for each in self.live}) == 1
        step = self.scheduler.schedule()
        assert step.state.num_tokens <= self.scheduler.max_batch_tokens
        scheduled = [chunk.sequence for chunk in step.chunks]
        assert scheduled or self.unread or not self.live
        assert not are_equals or all(each in scheduled or each.length >= each.max_length for each in oldest)
        assert all(each in scheduled or each.length >= each.max_length for each in self.scheduler.running)
        self.num_computed += step.state.num_tokens

        self.device.copy(step.page_copies)
        histories = []
        for chunk in step.chunks:
            sequence = chunk.sequence
            assert chunk.start < chunk.stop
            histories.append([*sequence.token_ids, self.last_tokens.get(sequence.slot)][: chunk.stop])
            self.device.write(sequence.cache_entry, sequence.salt, histories[-1], chunk.start)
        sampled = []
        for chunk, history in zip(step.chunks, histories, strict=True):
            self.device.check(chunk.sequence.cache_entry, chunk.sequence.salt, history, chunk.start)
            for sampler in chunk.samplers:
                self.last_tokens[sampler.slot] = next_token(history)
                sampled.append((sampler, next_token(history)))
        self.scheduler.advance(step)
        self.cache.commit_step()

        ready, self.unread = (self.unread, sampled) if self.late else (sampled, [])
        for sequence, token in ready:
            if sequence in self.live:
                assert token == next_token(sequence.token_ids)
                sequence.token_ids.append(token)
                self.scheduler.record_tokens(sequence)
                if len(sequence.token_ids) == sequence.max_length:
                    self.cancel([sequence])
        return step

    def break_step(self, after_advance):
        """A step whose copies and KV never reach the device."""
        step = self.scheduler.schedule()
        if after_advance:
            self.scheduler.advance(step)
        self.scheduler.restart(self.live)
        self.unread = []

    def drain(self):
        for _ in range(sum(2 * sequence.max_length + 2 for sequence in self.live)):
            if self.live:
                self.step()
        assert not self.live
