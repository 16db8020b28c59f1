"""A link, with its replica in this process."""

import pytest
import ray

from radixserve.engine.cluster import link
from radixserve.engine.cluster.placement import Share
from radixserve.engine.cluster.replica import Replica
from radixserve.engine.settings import parse_settings


class LocalProcesses:
    def __init__(self, settings, share):
        self.load = lambda: Replica().start(settings, share.memory)

    def stop(self):
        pass


@pytest.mark.parametrize(("budget_bytes", "max_model_len"), [(300_000, None), (600_000, 2048)])
def test_a_replica_comes_back_with_its_pool_when_less_memory_looks_free(
    tiny_model, monkeypatch, budget_bytes, max_model_len
):
    budgets = iter([budget_bytes, budget_bytes // 2])
    monkeypatch.setattr("radixserve.engine.runner.kv_store.kv_budget_bytes", lambda device: next(budgets))
    monkeypatch.setattr(ray, "get_runtime_context", type("Context", (), {"get_node_id": lambda self: "here"}))
    monkeypatch.setattr(link, "Processes", LocalProcesses)
    settings = parse_settings({"model": tiny_model, "max_model_len": max_model_len})
    replica = link.Link("decode-0", settings, Share(cpus=1, gpus=0, threads=1, memory=1.0), prefills=False)

    def next_life():
        replica.wait_until_loaded()
        return replica.receive().stats["kv"]["total_pages"], replica.greeting.max_model_len

    first = next_life()
    replica._lose("it was killed")
    assert next_life() == first
