"""Each tenant's share of the engine, and who gives way to whom."""

from typing import Generic

from radixserve.engine.cache.kv_cache import KVCache
from radixserve.engine.scheduler.sequence import S


class Shares(Generic[S]):
    """A tenant's share is its part of the slots or its part of the pages, whichever is larger.

    It is measured only when tenants compete, and holds for one step. A tenant's only running sequence is
    never taken for being over a share, so that a request of any size gets to its end.
    """

    def __init__(self, running: list[S], cache: KVCache, num_slots: int) -> None:
        self._running = running
        self._cache = cache
        self._num_slots = num_slots
        self._by_tenant: dict[str, list[S]] | None = None
        self._pages: dict[str, int] = {}

    def of(self, tenant: str, num_more_slots: int = 0, num_more_pages: int = 0) -> float:
        own = self._tenants().get(tenant, [])
        if own and tenant not in self._pages:
            self._pages[tenant] = self._count_pages(own)
        num_slots = len(own) + num_more_slots
        num_pages = self._pages.get(tenant, 0) + num_more_pages + num_slots * self._cache.state_pages
        return max(num_slots / self._num_slots, num_pages / self._cache.pools[0].num_pages)

    def record_admission(self, sequence: S) -> None:
        if self._by_tenant is not None:
            self._by_tenant.setdefault(sequence.tenant, []).append(sequence)
        if sequence.tenant in self._pages:
            self._pages[sequence.tenant] += self._cache.pages_for(sequence.length)

    def record_removal(self, sequence: S) -> None:
        self._by_tenant = None
        self._pages.pop(sequence.tenant, None)

    def is_entitled(self, sequence: S) -> bool:
        """Whether there are other tenants, and the sequence would leave its own within an equal share."""
        equal_share = self._equal_share(sequence.tenant)
        num_pages = self._cache.pages_for(sequence.length)
        return equal_share < 1 and self.of(sequence.tenant, 1, num_pages) <= equal_share

    def find_displaceable(self, sequence: S) -> S | None:
        """What must make way for an entitled sequence: one of the tenant furthest over an equal share."""
        victim, tenant = self.find_victim(), sequence.tenant
        share = self.of(victim.tenant)
        if len(self._tenants()[victim.tenant]) == 1 or share <= self._equal_share(tenant):
            return None
        # Two tenants that would only trade places would do so again and again.
        would_overtake = self.of(tenant, 2, 2 * self._cache.pages_for(sequence.length)) > share
        return None if would_overtake and tenant in self._tenants() else victim

    def find_victim(self) -> S:
        """The largest tenant's newest sequence of its last priority. If each has only one, the newest."""
        tenants = [tenant for tenant, own in self._tenants().items() if len(own) > 1]
        if not tenants:
            return self._running[-1]
        largest = max(tenants, key=self.of) if len(tenants) > 1 else tenants[0]
        return max(reversed(self._tenants()[largest]), key=lambda sequence: sequence.priority)

    def _equal_share(self, tenant: str) -> float:
        return 1 / (len(self._tenants()) + (tenant not in self._tenants()))

    def _tenants(self) -> dict[str, list[S]]:
        if self._by_tenant is None:
            self._by_tenant = {}
            for sequence in self._running:
                self._by_tenant.setdefault(sequence.tenant, []).append(sequence)
        return self._by_tenant

    def _count_pages(self, sequences: list[S]) -> int:
        """A shared page counts once, and those that a prompt has yet to take count already."""
        held: set[int] = set()
        num_to_come = 0
        for sequence in sequences:
            assert sequence.cache_entry is not None
            table = sequence.cache_entry.tables[0]
            held.update(table.locked)
            num_to_come += max(0, self._cache.pages_for(sequence.length) - table.num_pages)
        return len(held) + num_to_come
