"""Starts the engine that the settings describe. Importing this loads neither torch nor Ray."""

from radixserve.engine.core.interface import AnyEngine
from radixserve.engine.types.settings import Settings


def create_engine(settings: Settings) -> AnyEngine:
    if not settings.uses_ray:
        from radixserve.engine.distributed.tensor_parallel.leader import start_engine

        return start_engine(settings)
    from radixserve.engine.distributed.replicas import runtime

    runtime.connect(settings.ray_address)
    from radixserve.engine.distributed.replicas.cluster import Cluster

    return Cluster(settings)
