import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from radixserve.engine.scheduler.batch import BatchState
from radixserve.engine.scheduler.status import SequenceStatus
from tests.engine.scheduler.simulation import Simulation


class SchedulerAgainstPlainDecoding(RuleBasedStateMachine):
    @initialize(
        num_pages=st.sampled_from([10, 14, 100]),
        budget=st.sampled_from([1, 3, 16, 64]),
        slots=st.sampled_from([1, 3, 8]),
        windows=st.sampled_from([(None,), (None, 7)]),
        reuse=st.booleans(),
        late=st.booleans(),
    )
    def start(self, **options):
        self.simulation, self.groups = Simulation(**options), []

    @rule(
        shared=st.sampled_from([0, 8, 19]),
        rest=st.lists(st.integers(0, 2), min_size=1, max_size=9),
        num_new=st.integers(1, 12),
        n=st.sampled_from([1, 1, 4]),
        salt=st.sampled_from([0, 0, 1]),
        tenant=st.sampled_from("aaabbc"),
        priority=st.sampled_from([0, 0, 0, -1, 1]),
    )
    def add(self, shared, rest, num_new, **options):
        self.groups.append(self.simulation.add([1] * shared + rest, num_new, **options))

    @rule(count=st.integers(1, 4))
    def step(self, count):
        for _ in range(count):
            self.simulation.step()

    @rule(after_advance=st.booleans(), count=st.integers(0, 4))
    def break_a_step(self, after_advance, count):
        self.step(count)
        self.simulation.break_step(after_advance)

    @precondition(lambda self: self.groups)
    @rule(data=st.data())
    def cancel(self, data):
        self.simulation.cancel(self.groups.pop(data.draw(st.integers(0, len(self.groups) - 1))))

    @invariant()
    def every_sequence_is_where_its_status_says(self):
        self.simulation.cache.check_integrity()
        scheduler, live = self.simulation.scheduler, self.simulation.live
        slots = [sequence.slot for sequence in scheduler.running] + scheduler._free_slots
        assert sorted(slots) == list(range(scheduler._num_slots))
        placed = [*scheduler.running, *scheduler.waiting, *(fork for each in live for fork in each.forks)]
        assert sorted(map(id, placed)) == sorted(map(id, live))
        assert len(scheduler.waiting) == len(list(scheduler.waiting))
        for each in (sequence for group in self.groups for sequence in group):
            assert (each.status is SequenceStatus.RUNNING) == (each in scheduler.running)
            assert each.is_queued == (each in scheduler.waiting)
            assert (each.status is SequenceStatus.FINISHED) == (each not in live)

    def teardown(self):
        if simulation := getattr(self, "simulation", None):
            simulation.drain()
            assert all(len(each.token_ids) == each.max_length for group in self.groups for each in group)
            assert not simulation.scheduler.running
            assert not simulation.scheduler.waiting
            assert all(pool.num_locked == 0 for pool in simulation.cache.pools)


TestScheduler = SchedulerAgainstPlainDecoding.TestCase
TestScheduler.settings = settings(max_examples=200, stateful_step_count=30, deadline=None)


def test_a_finished_sequence_has_no_slot_and_never_comes_back():
    simulation = Simulation()
    (sequence,) = simulation.add([7], 1)
    simulation.drain()
    with pytest.raises(RuntimeError, match="FINISHED has no slot"):
        _ = sequence.slot
    with pytest.raises(RuntimeError, match="from FINISHED to WAITING"):
        simulation.scheduler.add(sequence)


def test_a_burst_computes_its_common_prefix_once():
    simulation = Simulation()
    sequences = [simulation.add([7] * 133 + [100 + i, 5], 1)[0] for i in range(8)]
    simulation.drain()
    assert [sequence.num_cached_tokens for sequence in sequences] == [0] + [133] * 7
    assert simulation.num_computed == 133 + 8 * 2


def test_copies_of_a_long_cached_prompt_are_admitted_a_few_at_a_step(monkeypatch):
    monkeypatch.setattr("radixserve.engine.scheduler.scheduler._MAX_MATCHED_TOKENS", 80)
    simulation = Simulation()
    simulation.add([7] * 40, 1)
    simulation.drain()
    for tenant in "aaaaab":
        simulation.add([7] * 40, 9, tenant=tenant)
    simulation.step()
    assert sorted(sequence.tenant for sequence in simulation.scheduler.running) == ["a", "a", "b"]
    simulation.drain()


def test_a_fully_cached_prompt_of_whole_pages_still_computes_its_last_token():
    simulation = Simulation()
    for expected in (0, 15):
        (sequence,) = simulation.add([7] * 16, 2)
        simulation.drain()
        assert sequence.num_cached_tokens == expected


def test_a_long_prompt_is_chunked_beside_running_streams():
    simulation = Simulation(budget=16)
    simulation.add([1], 50)
    simulation.step()
    simulation.add([2] * 100, 1)
    assert [simulation.step().state for _ in range(2)] == [BatchState(1, 1, 16, 15), BatchState(1, 1, 16, 30)]


def test_eviction_comes_before_preemption_which_takes_the_newest():
    simulation = Simulation(num_pages=8)
    simulation.add([1] * 28, 2)
    simulation.drain()
    (old,), (new,) = simulation.add([2] * 4, 24), simulation.add([3] * 4, 24)
    while not simulation.scheduler.num_preemptions:
        simulation.step()
    assert len(old.token_ids) > 16
    assert (simulation.scheduler.running, list(simulation.scheduler.waiting)) == ([old], [new])


def test_small_requests_never_overtake_a_large_one_that_waits_for_pages():
    simulation = Simulation(num_pages=8)
    simulation.add([1] * 8, 6)
    simulation.step()
    (large,), (small,) = simulation.add([2] * 30, 1), simulation.add([3], 1)
    while large in simulation.live:
        assert small in simulation.scheduler.waiting
        simulation.step()


def test_sequences_that_wait_for_their_inputs_hold_nobody_up():
    simulation = Simulation()
    for _ in range(100):
        (slow,) = simulation.add([1, 2], 1)
        slow.has_slow_inputs, slow.is_ready = True, lambda num_cached: False
    assert simulation.add([3], 1) == simulation.scheduler.schedule().admitted


def test_padded_states_cover_the_step_and_are_few():
    keys = set()
    for count in range(1, 257):
        for kv_len in (1, 300, 5000):
            padded = BatchState(0, count, count, kv_len).padded()
            assert count <= padded.num_generation == padded.num_tokens <= count * 1.25
            assert padded.max_kv_len >= kv_len
            keys.add(padded)
    assert len({hash(key) for key in keys}) == len(keys) <= 3 * 28
    assert BatchState(3, 5, 70, 1000).padded() == BatchState(4, 16, 80, 1024)


@pytest.mark.parametrize(("windows", "num_reused"), [((None,), 64), ((None, 70), 76)])
def test_a_running_reply_is_reused_by_runs_or_with_a_window_by_pages(windows, num_reused):
    simulation = Simulation(windows=windows)
    (first,) = simulation.add([1] * 10, 100)
    for _ in range(69):
        simulation.step()
    (second,) = simulation.add([*first.token_ids, 2], 1)
    simulation.step()
    assert second.num_cached_tokens == num_reused


@pytest.mark.parametrize(("num_pages", "num_passes"), [(100, 9), (4, 3)])
def test_a_step_gets_the_passes_that_there_are_pages_for_and_its_state_covers_them(num_pages, num_passes):
    simulation = Simulation(num_pages)
    simulation.add([1] * 4, 10)
    simulation.add([2] * 5, 10)
    simulation.step()
    step = simulation.scheduler.schedule()
    assert step.state.max_kv_len == 6  # as a drafter reads it first
    simulation.scheduler.add_passes(step, 16)
    assert (step.num_passes, step.state.max_kv_len) == (num_passes, 5 + num_passes)
