"""A link, with its replica in this process."""

import pytest
import ray

from radixserve.engine.distributed.replicas import link
from radixserve.engine.distributed.replicas.placement import Share
from radixserve.engine.distributed.replicas.replica import Replica
from radixserve.engine.types.settings import parse_settings
from tests.tiny_models import save_tiny_model


class LocalProcesses:
    def __init__(self, settings, share):
        self.load = lambda: Replica().start(settings, share.memory)

    def stop(self):
        pass


@pytest.mark.parametrize(
    ("model_type", "budget_bytes", "max_model_len"),
    [("llama", 300_000, None), ("llama", 600_000, 2048), ("gemma2", 300_000, None)],  # the last has two pools
)
def test_a_replica_comes_back_with_its_pool_when_less_memory_looks_free(
    tmp_path, monkeypatch, model_type, budget_bytes, max_model_len
):
    budgets = iter([budget_bytes, budget_bytes // 2])
    monkeypatch.setattr("radixserve.engine.runner.kv_store.kv_budget_bytes", lambda *_: next(budgets))
    monkeypatch.setattr(ray, "get_runtime_context", type("Context", (), {"get_node_id": lambda self: "here"}))
    monkeypatch.setattr(link, "Processes", LocalProcesses)
    model = save_tiny_model(tmp_path, model_type, head_dim=16, sliding_window=24)
    settings = parse_settings({"model": model, "max_model_len": max_model_len})
    replica = link.Link("decode-0", settings, Share(cpus=1, gpus=0, threads=1, memory=1.0), prefills=False)

    def next_life():
        replica.wait_until_loaded()
        return replica.receive().stats["kv"]["pools"], replica.ready.max_model_len

    first = next_life()
    replica._lose("it was killed")
    assert next_life() == first
