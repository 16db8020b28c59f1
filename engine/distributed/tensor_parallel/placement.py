"""This process's place in a tensor-parallel group, as torchrun's environment variables give it."""

import os
from dataclasses import dataclass

from radixserve.engine.types.errors import StartupError
from radixserve.engine.types.settings import Settings


@dataclass(frozen=True)
class Placement:
    rank: int
    size: int
    local_rank: int  # counts the GPUs
    local_size: int  # the ranks that share this machine's cores and memory
    address: str
    port: int


def read_placement(settings: Settings) -> Placement:
    try:
        ranks = [int(os.environ[name]) for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "LOCAL_WORLD_SIZE")]
        rank, size, local_rank, local_size = ranks
        address, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    except KeyError as missing:
        raise StartupError(
            f"setting tensor_parallel: each rank needs a process from torchrun, and {missing.args[0]} is "
            f"not set; use `radixserve serve MODEL --set tensor_parallel={settings.tensor_parallel}`"
        ) from None
    except ValueError as error:
        raise StartupError(f"setting tensor_parallel: a variable of torchrun's is wrong: {error}") from None
    if size != settings.tensor_parallel:
        raise StartupError(
            f"setting tensor_parallel: is {settings.tensor_parallel}, but WORLD_SIZE is {size}"
        )
    return Placement(rank, size, local_rank, local_size, address, port)
