"""Gives a replica its devices and its processes."""

import math
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import ray
from ray.util.placement_group import placement_group, remove_placement_group
from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

from radixserve.engine.distributed.replicas.messages import ReplicaReady
from radixserve.engine.distributed.replicas.replica import Replica
from radixserve.engine.types.errors import StartupError
from radixserve.engine.types.settings import Settings, SpeculativeSettings

_PLACEMENT_SECONDS = 60
_LOADING_SECONDS = 1800  # as long as TorchServe gives a worker
_LAST_WORD_SECONDS = 2
# A local Ray is ours alone, and may have fewer cores than there are processes. Ray wants some amount.
_TOKEN_CPU = 0.001


@dataclass(frozen=True)
class Share:
    """What each process of each replica gets."""

    cpus: float
    gpus: int
    threads: int
    memory: float  # of its device

    @classmethod
    def divide(cls, settings: Settings) -> "Share":
        """A GPU each where there are GPUs, or else an equal part of the cluster's cores and memory."""
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        num_replicas = settings.replicas + settings.prefill_replicas
        num_gpus = int(sum(node.get("GPU", 0) for node in nodes))
        if settings.device == "cuda" or (settings.device == "auto" and num_gpus):
            if (needed := num_replicas * settings.tensor_parallel) > num_gpus:
                raise StartupError(f"setting replicas: they need {needed} GPUs, but Ray has {num_gpus}")
            return cls(cpus=0, gpus=1, threads=1, memory=1.0)
        cores = [int(node["CPU"]) for node in nodes if node.get("CPU", 0) >= 1] or [1]
        per_node = math.ceil(num_replicas / len(cores)) * settings.tensor_parallel
        threads = max(1, min(cores) // per_node)
        cpus = min(threads, min(cores) / per_node) if settings.ray_address else _TOKEN_CPU
        return cls(math.floor(cpus * 1000) / 1000, gpus=0, threads=threads, memory=1 / per_node)


def replica_settings(settings: Settings, share: Share, prefills: bool) -> Settings:
    drafts = not prefills or settings.speculative.method == "eagle"  # EAGLE's KV is part of the pages
    return replace(
        settings,
        device="cuda" if share.gpus else "cpu",
        speculative=settings.speculative if drafts else SpeculativeSettings(),
    )


class Processes:
    """One life of a replica: an actor for each tensor-parallel rank, all on one node."""

    def __init__(self, settings: Settings, share: Share) -> None:
        self._settings, self._share = settings, share
        self._following: list[Any] = []
        self._bundle = {"GPU": 1.0} if share.gpus else {"CPU": share.cpus}
        self._group = placement_group([self._bundle] * settings.tensor_parallel, strategy="STRICT_PACK")
        self.ranks: list[Any] = [
            ray.remote(Replica)
            .options(
                num_cpus=share.cpus,
                num_gpus=share.gpus,
                scheduling_strategy=PlacementGroupSchedulingStrategy(self._group, rank),
            )
            .remote()
            for rank in range(settings.tensor_parallel)
        ]

    def load(self) -> ReplicaReady:
        """Blocks until the model is loaded, or raises a StartupError."""
        loads: list[Any] = []
        try:
            if not self._group.wait(_PLACEMENT_SECONDS):
                needs = f"{len(self.ranks)} x {self._bundle}"
                raise StartupError(f"setting replicas: no node of the Ray cluster has room for one ({needs})")
            self._set_up()
            arguments = self._settings, self._share.memory
            self._following = [actor.follow.remote(*arguments) for actor in self.ranks[1:]]
            loads = [self.ranks[0].start.remote(*arguments), *self._following]
            ray.get(ray.wait(loads, timeout=_LOADING_SECONDS)[0])  # a follower returns only if it has failed
            ready: ReplicaReady = ray.get(loads[0], timeout=_LAST_WORD_SECONDS)
        except ray.exceptions.RayError as error:
            raise StartupError(_explain(error, loads)) from error
        return ready

    def has_lost_a_follower(self) -> bool:
        """Under NCCL, rank 0 would go on waiting for it."""
        return bool(self._following and ray.wait(self._following, timeout=0)[0])

    def stop(self) -> None:
        if ray.is_initialized():
            with suppress(ray.exceptions.RayError):
                for actor in self.ranks:
                    ray.kill(actor)
                remove_placement_group(self._group)

    def _set_up(self) -> None:
        """Set what torchrun would. Cores and memory are divided already, so each rank seems to be alone."""
        port, *gpus = ray.get(
            [self.ranks[0].find_free_port.remote(), *(actor.name_gpus.remote() for actor in self.ranks)],
            timeout=_LOADING_SECONDS,
        )
        calls = []
        for rank, actor in enumerate(self.ranks):
            values = {
                "NUMBA_NUM_THREADS": self._share.threads,
                "RANK": rank,
                "WORLD_SIZE": len(self.ranks),
                "LOCAL_RANK": rank,
                "LOCAL_WORLD_SIZE": 1,
                "MASTER_ADDR": "127.0.0.1",
                "MASTER_PORT": port,
            }
            if self._share.gpus:  # NCCL copies directly only between GPUs that both ranks see
                values["CUDA_VISIBLE_DEVICES"] = ",".join(gpus)
            calls.append(actor.set_up.remote({name: str(value) for name, value in values.items()}))
        ray.get(calls, timeout=_LOADING_SECONDS)


def _explain(first_error: Exception, loads: list[Any]) -> str:
    """The rank that knows why may be heard of later than those that it brought down."""
    for load in loads:
        try:
            ray.get(load, timeout=_LAST_WORD_SECONDS)
        except ray.exceptions.RayError as error:
            if isinstance(cause := getattr(error, "cause", None), StartupError):
                return str(cause)
    return f"a replica failed to start: {getattr(first_error, 'cause', None) or first_error}"
