"""One tenant's flood, of any kind, holds another up for a bounded number of steps."""

import itertools

import pytest

from radixserve.engine.scheduler.connector import KVConnector
from radixserve.engine.scheduler.sequence import MAX_SKIPS
from tests.engine.scheduler.simulation import Simulation

FLOODS = {
    "queue": {"count": 2000, "prompt": 3, "num_new": 4},
    "slots": {"count": 20, "prompt": 3, "num_new": 60},
    "pages": {"count": 20, "prompt": 90, "num_new": 200},
    "budget": {"count": 20, "prompt": 190, "num_new": 1},
    "choices": {"count": 2, "prompt": 9, "num_new": 60, "n": 64},
    "priority": {"count": 20, "prompt": 3, "num_new": 60, "priority": -100},
}
first_tokens = itertools.count(10)


def flood(simulation, tenant, count, prompt, num_new, **options):
    prompts = ([next(first_tokens)] * prompt for _ in range(count))
    return [simulation.add(each, num_new, tenant=tenant, **options)[0] for each in prompts]


def count_steps(simulation, sequences, limit=2000):
    for num_steps in range(limit):
        if not any(each in simulation.live for each in sequences):
            return num_steps
        simulation.step()
    raise AssertionError("starved")


def count_running(simulation, tenant):
    return sum(each.tenant == tenant for each in simulation.scheduler.running)


@pytest.mark.parametrize("late", [False, True])
@pytest.mark.parametrize("kind", FLOODS)
def test_a_tenant_is_served_at_once_beside_a_flood(kind, late):
    simulation = Simulation(num_pages=100, budget=32, slots=8, late=late)
    flood(simulation, "loud", **FLOODS[kind])
    for _ in range(30):
        simulation.step()
    # Alone, its 60 prompt tokens would take 2 steps, and its replies 9 more.
    assert count_steps(simulation, flood(simulation, "quiet", count=2, prompt=30, num_new=10)) <= 17


@pytest.mark.parametrize("num_pages", [1000, 60])
def test_two_floods_settle_at_equal_shares_without_thrashing(num_pages):
    num_computed = []
    for late_tenant in ("early", "late"):
        simulation = Simulation(num_pages, slots=8)
        early = flood(simulation, "early", count=60, prompt=30, num_new=18)
        for _ in range(5):
            simulation.step()
        late = flood(simulation, late_tenant, count=60, prompt=30, num_new=18)
        for _ in range(200):
            simulation.step()
        done = [sum(each not in simulation.live for each in group) for group in (early, late)]
        simulation.drain()
        num_computed.append(simulation.num_computed)
    assert min(done) >= 0.8 * max(done) > 15
    assert num_computed[1] < 1.05 * num_computed[0]


def test_displacement_stops_at_an_equal_share():
    simulation = Simulation(num_pages=1000, slots=9)
    for tenant, shares in (("a", [9, 0, 0]), ("b", [5, 4, 0]), ("c", [3, 3, 3])):
        flood(simulation, tenant, count=20, prompt=2, num_new=200)
        for _ in range(20):
            simulation.step()
        assert [count_running(simulation, each) for each in "abc"] == shares
    assert simulation.scheduler.num_preemptions == 4 + 3


def test_prompts_share_the_budget_and_none_of_it_goes_unused():
    simulation = Simulation(budget=40)
    flood(simulation, "a", count=1, prompt=300, num_new=1)
    flood(simulation, "b", count=1, prompt=45, num_new=1)
    sizes = [[chunk.num_tokens for chunk in simulation.step().chunks] for _ in range(4)]
    assert sizes == [[20, 20], [20, 20], [35, 5], [40]]


def test_a_request_for_the_whole_pool_neither_starves_nor_stops_the_others():
    simulation = Simulation(num_pages=50)
    small = flood(simulation, "small", count=400, prompt=6, num_new=10)
    small += flood(
        simulation, "small", count=3, prompt=6, num_new=15, priority=-1
    )  # so that ends are staggered
    simulation.step()
    huge = flood(simulation, "huge", count=3, prompt=190, num_new=10)
    assert count_steps(simulation, huge[:1]) < MAX_SKIPS + 40
    assert 30 < sum(each not in simulation.live for each in small) < 400


def test_more_tenants_than_slots_take_turns():
    simulation = Simulation(slots=2)
    for tenant in "abcde":
        flood(simulation, tenant, count=10, prompt=2, num_new=3)
    admitted = [each.tenant for _ in range(15) for each in simulation.step().admitted]
    assert "".join(admitted) == "abcde" * 2


def test_priority_orders_a_tenants_queue_and_picks_its_victim():
    simulation = Simulation(slots=1)
    queued = [flood(simulation, "", 1, 2, 1, priority=priority)[0] for priority in (0, 5, -1, 0)]
    assert [simulation.step().admitted[0] for _ in queued] == [queued[index] for index in (2, 0, 3, 1)]

    simulation = Simulation(num_pages=8)
    (old,) = flood(simulation, "", 1, 4, 24, priority=1)
    simulation.step()
    (urgent,) = flood(simulation, "", 1, 4, 24)
    while not simulation.scheduler.num_preemptions:
        simulation.step()
    assert (simulation.scheduler.running, list(simulation.scheduler.waiting)) == ([urgent], [old])


def test_a_tenant_whose_requests_all_wait_for_something_holds_no_other_up():
    class SlowTier(KVConnector):
        def is_loading(self, sequence, entry):
            return sequence.tenant == "slow"

    simulation = Simulation(connector=SlowTier())
    flood(simulation, "slow", count=100, prompt=2, num_new=1)
    assert flood(simulation, "quick", count=1, prompt=2, num_new=1) == simulation.step().admitted


def test_a_request_whose_image_is_being_encoded_displaces_and_blocks_nobody():
    simulation = Simulation(slots=8)
    flood(simulation, "loud", count=400, prompt=3, num_new=10)
    simulation.step()
    (pictured,) = flood(simulation, "quiet", count=1, prompt=8, num_new=2)
    pictured.has_slow_inputs, pictured.is_ready = True, lambda num_cached: False
    for _ in range(2 * MAX_SKIPS):
        assert len(simulation.step().chunks) == 8
    assert simulation.scheduler.num_preemptions == 0
    del pictured.is_ready
    assert count_steps(simulation, [pictured]) <= 3
