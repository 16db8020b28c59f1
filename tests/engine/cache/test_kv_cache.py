import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from tests.engine.cache.fake_device import FakeDevice, make_cache
from tests.engine.cache.test_radix_tree import common_length

token_lists = st.lists(st.integers(0, 1), max_size=14)


class CacheAgainstFakeDevice(RuleBasedStateMachine):
    @initialize(num_pages=st.sampled_from([3, 8, 400]), windows=st.sampled_from([[None], [None, 5], [6]]))
    def start(self, num_pages, windows):
        self.cache = make_cache(num_pages, windows)
        self.windows = windows
        self.device = FakeDevice(self.cache)
        self.never_forgets = num_pages == 400 and windows == [None]
        self.running, self.finished = {}, []

    def pick(self, data):
        entry = list(self.running)[data.draw(st.integers(0, len(self.running) - 1))]
        return entry, *self.running[entry]

    @rule(salt=st.integers(0, 1), tokens=token_lists)
    def match_prefix(self, salt, tokens):
        known = [stored for other, stored in [*self.running.values(), *self.finished] if other == salt]
        longest = max((common_length(tokens, stored) for stored in known), default=0)
        entry = self.cache.match_prefix(salt, tokens)
        assert entry.length == longest if self.never_forgets else entry.length <= longest
        self.running[entry] = (salt, tokens[: entry.length])

    @precondition(lambda self: self.running)
    @rule(data=st.data(), new=token_lists.filter(bool), prompt_length=st.integers(0, 20))
    def compute(self, data, new, prompt_length):
        entry, salt, tokens = self.pick(data)
        if self.cache.can_reserve(entry, len(tokens), len(tokens + new)):
            self.cache.reserve(entry, len(tokens), len(tokens + new))
            self.device.copy(self.cache.take_copies())
            self.device.write(entry, salt, tokens + new, len(tokens))
            self.cache.cache_tokens(entry, new)
            self.cache.slide_windows(entry, prompt_length)
            self.running[entry] = (salt, tokens + new)

    @rule(salt=st.integers(0, 1), tokens=st.lists(st.integers(0, 1), min_size=20, max_size=20))
    def restore(self, salt, tokens):
        entry = self.cache.match_prefix(salt, tokens)
        self.cache.discard(entry)
        entry = self.cache.match_prefix(salt, tokens[: entry.length - entry.length % 4])
        if entry.length % 4 or not self.cache.can_reserve(entry, entry.length, 20):
            self.cache.discard(entry)
            return
        self.cache.reserve_for_import(entry, 20)
        assert not self.cache.take_copies()
        self.device.write(entry, salt, tokens, entry.length, only_locked=True)
        self.cache.cache_tokens(entry, tokens[entry.length :])
        self.running[entry] = (salt, tokens)

    @precondition(lambda self: self.running)
    @rule(data=st.data())
    def fork(self, data):
        entry, salt, tokens = self.pick(data)
        self.running[self.cache.fork(entry, len(tokens))] = (salt, tokens)

    @precondition(lambda self: self.running and not any(self.windows))
    @rule(data=st.data())
    def truncate(self, data):
        entry, salt, tokens = self.pick(data)
        length = data.draw(st.integers(0, len(tokens)))
        self.cache.truncate(entry, length)
        self.running[entry] = (salt, tokens[:length])

    @precondition(lambda self: self.running)
    @rule(data=st.data(), keep=st.booleans())
    def end(self, data, keep):
        entry, salt, tokens = self.pick(data)
        del self.running[entry]
        (self.cache.free if keep else self.cache.discard)(entry)
        self.finished += [(salt, tokens)] * keep

    @invariant()
    def every_running_sequence_sees_its_own_kv(self):
        self.cache.check_integrity()
        for entry, (salt, tokens) in self.running.items():
            self.device.check(entry, salt, tokens, len(tokens))
        if not self.running:
            assert all(len(pool.free) + pool.num_cached == pool.num_pages for pool in self.cache.pools)


TestCacheAgainstFakeDevice = CacheAgainstFakeDevice.TestCase
TestCacheAgainstFakeDevice.settings = settings(max_examples=150, stateful_step_count=40, deadline=None)


def serve(cache, tokens, prompt_length=0):
    """Compute a sequence a token at a time, and return how much of it was cached."""
    entry = cache.match_prefix(0, tokens)
    num_cached = entry.length
    for position in range(num_cached, len(tokens)):
        cache.reserve(entry, position, position + 1)
        cache.cache_tokens(entry, [tokens[position]])
        cache.slide_windows(entry, prompt_length)
    cache.free(entry)
    return num_cached


def test_eviction_takes_the_tail_of_the_least_recently_used():
    cache = make_cache(6)
    serve(cache, [1] * 12)
    serve(cache, [2] * 12)
    serve(cache, [1] * 12)
    serve(cache, [3] * 4)
    assert cache.match_prefix(0, [1] * 12).length == 12
    assert cache.match_prefix(0, [2] * 12).length == 8


def test_a_prefix_is_not_reused_past_what_a_window_dropped():
    cache = make_cache(50, [None, 6])
    tokens = list(range(40))
    serve(cache, tokens, prompt_length=12)
    assert [cache.match_prefix(0, tokens[:length]).length for length in (10, 25, 40)] == [10, 12, 40]


def test_the_integrity_check_finds_a_leak():
    cache = make_cache(4)
    cache.pools[0].allocate()
    with pytest.raises(RuntimeError, match="reference counts"):
        cache.check_integrity()


def test_an_abandoned_step_leaves_no_page_whose_copy_never_ran():
    cache = make_cache(16)
    parent = cache.match_prefix(0, [])
    cache.reserve(parent, 0, 10)
    cache.cache_tokens(parent, [7] * 10)
    cache.commit_step()
    cache.reserve(parent, 10, 11)
    child = cache.match_prefix(0, [7] * 6)
    cache.reserve(child, 6, 7)
    assert cache.take_copies()
    cache.abandon_step()
    assert (parent.length, child.length, cache.pools[0].num_locked) == (8, 4, 0)
    cache.check_integrity()
