import threading
from collections import Counter
from contextlib import suppress

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from radixserve.engine.types.settings import QueueSettings, Settings
from radixserve.handler.api.core.errors import ApiError
from radixserve.handler.api.server.admission import Admission
from radixserve.handler.api.server.background import FairPool


def admission(num_tenants=1, batch_size=1024, max_running=256, replicas=1, **queue):
    settings = Settings("model", max_running=max_running, replicas=replicas, queue=QueueSettings(**queue))
    return Admission(settings, num_tenants, batch_size)


def flood(queue, tenant):
    taken = 0
    with suppress(ApiError):
        while True:
            taken += queue.take(tenant, 1)
    return taken


@pytest.mark.parametrize(
    ("options", "accepted"),
    [
        ({}, 768),
        ({"replicas": 2, "size": 0}, 512),
        ({"replicas": 4}, 896),
        ({"batch_size": 64}, 56),
        ({"batch_size": 2}, 1),
        ({"tenant_size": 10}, 266),
        ({"num_tenants": 2, "tenant_size": 0}, 256),
        ({"num_tenants": 2}, 512),
    ],
)
def test_what_one_tenant_can_hold(options, accepted):
    assert flood(admission(**options), "a") == accepted


def test_tenants_that_flood_end_up_with_equal_shares_and_leave_room():
    queue = admission(num_tenants=4)
    held = Counter()
    for _ in range(1000):
        for tenant in "abc":
            held[tenant] += flood(queue, tenant) - 1
            queue.release(tenant, 1)
    assert max(held.values()) - min(held.values()) <= 2
    assert flood(queue, "d") > 50


@settings(derandomize=True, deadline=None)
@given(
    st.integers(2, 64),
    st.integers(1, 16),
    st.integers(0, 16),
    st.none() | st.integers(0, 20),
    st.lists(st.tuples(st.sampled_from("abcd"), st.integers(0, 1024)), max_size=60),
)
def test_it_stays_below_the_batch_and_has_a_place_for_a_tenant_with_none(
    batch_size, max_running, size, tenant_size, events
):
    queue = admission(4, batch_size, max_running, size=size, tenant_size=tenant_size)
    held = {tenant: [] for tenant in "abcd"}
    for tenant, wanted in events:
        if wanted % 4:
            try:
                held[tenant].append(queue.take(tenant, wanted))
            except ApiError:
                assert held[tenant] or (queue.capacity < 6 and any(held.values()))
        elif held[tenant]:
            queue.release(tenant, held[tenant].pop())
        assert sum(map(sum, held.values())) <= queue.capacity < batch_size


def test_slow_work_of_several_tenants_leaves_a_thread_for_another():
    pool, release = FairPool(num_threads=8, tenant_threads=4), threading.Event()
    slow = [pool.submit(tenant, lambda: release.wait(60)) for tenant in "abc" for _ in range(20)]
    assert sum(future.running() for future in slow) == 4 + 2 + 1
    assert pool.submit("d", lambda: "quick").result(60) == "quick"
    assert slow.pop().cancel()
    release.set()
    assert all(future.result(60) for future in slow)
