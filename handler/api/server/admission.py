"""The bounded queue: how many places there are, and how many of them a tenant may take."""

from collections import Counter

from radixserve.engine.types.settings import Settings
from radixserve.handler.api.core.errors import ApiError


class Admission:
    """A request holds places from its arrival to its last byte, whether it is prepared, waits or runs."""

    def __init__(self, settings: Settings, num_tenants: int, batch_size: int | None) -> None:
        """The host shows at most `batch_size` requests at once, and hides those behind them."""
        self._running_places = settings.max_running * settings.replicas
        self.capacity = self._running_places + settings.queue.size
        if batch_size is not None:
            headroom = max(1, batch_size // 8)  # for /stats, and for the requests that are to be refused
            self.capacity = min(self.capacity, batch_size - headroom)
            self._running_places = min(self._running_places, self.capacity)
        self._tenant_size = settings.queue.tenant_size
        self._num_tenants = num_tenants
        self._held: Counter[str] = Counter()  # only tenants that hold something
        self.num_refused = 0

    def take(self, tenant: str, wanted: int) -> int:
        """Take places or raise a 429, and return how many were taken.

        A large request counts as at most half of what its tenant may hold, so any request fits alone.
        """
        room = self._room(tenant)
        places = min(wanted, max(1, (self._held[tenant] + room) // 2))
        if places > room:
            self.num_refused += 1
            is_own_doing = self._num_tenants > 1 and self._held[tenant]
            whose = "this tenant's share of the queue" if is_own_doing else "the server's queue"
            raise ApiError(429, f"{whose} is full: try again shortly", code="queue_full")
        self._held[tenant] += places
        return places

    def release(self, tenant: str, places: int) -> None:
        self._held[tenant] -= places
        if not self._held[tenant]:
            del self._held[tenant]

    def _room(self, tenant: str) -> int:
        held, total = self._held[tenant], self._held.total()
        num_active = len(self._held) + (not held)
        kept_for_idle_tenants = min(self._num_tenants - num_active, self.capacity // 2)
        free = self.capacity - total - kept_for_idle_tenants
        if self._tenant_size is not None:
            may_wait = self._tenant_size
        elif self._num_tenants > 1:
            may_wait = free  # so tenants that flood tend to equal shares, and leave as much again unused
        else:
            return free
        may_run = max(self._running_places // num_active - held, self._running_places - total)
        room = min(free, may_run + may_wait)
        return room if held else max(room, min(1, self.capacity - total))
