"""torchrun's `rdzv-backend: radixserve`, which it finds through the package's entry points.

torchrun's own back ends listen on every interface, without authentication, and TorchServe passes on none
of the options that would stop them.
"""

from collections.abc import Callable

from torch.distributed.elastic.rendezvous.api import (
    RendezvousClosedError,
    RendezvousHandler,
    RendezvousInfo,
    RendezvousParameters,
    RendezvousStoreInfo,
)

from radixserve.handler.torchserve.model_config import RENDEZVOUS_BACKEND

_HOST = "127.0.0.1"


class LoopbackRendezvous(RendezvousHandler):
    """One machine's ranks meet on a free port of its loopback interface."""

    def __init__(self, parameters: RendezvousParameters) -> None:
        self._run_id = parameters.run_id
        self._store: object = None  # it listens for as long as it is kept

    @property
    def use_agent_store(self) -> bool:
        return True

    def next_rendezvous(self) -> RendezvousInfo:
        # Not at the top: any program that imports torchrun's rendezvous package loads this module.
        from radixserve.engine.distributed.tensor_parallel.group import host_store

        if self.is_closed():  # TorchServe never connects to ranks that torchrun has restarted
            raise RendezvousClosedError("a rank has failed, and TorchServe will start another group")
        self._store = store = host_store(_HOST, 0)
        return RendezvousInfo(store, 0, 1, RendezvousStoreInfo(_HOST, store.port))

    def is_closed(self) -> bool:
        return self._store is not None

    def set_closed(self) -> None:
        """It closes after its only round."""

    def get_backend(self) -> str:
        return RENDEZVOUS_BACKEND

    def get_run_id(self) -> str:
        return self._run_id

    def num_nodes_waiting(self) -> int:
        return 0

    def shutdown(self) -> bool:
        return True


def find_handler() -> Callable[[RendezvousParameters], RendezvousHandler]:
    return LoopbackRendezvous
