"""Earlier responses, kept in the worker's memory for `previous_response_id` and for references to items."""

import threading
from collections import Counter, OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass

STORE_BYTES = 256 * 2**20
_ENTRY_BYTES = 512  # about what the objects around the bytes take


@dataclass(frozen=True, slots=True)
class StoredResponse:
    """As JSON, which has a known size and costs the collector nothing. It holds only its own turn."""

    previous_id: str | None
    input: bytes
    output: Sequence[bytes]  # each item
    response: bytes

    @property
    def num_bytes(self) -> int:
        return _ENTRY_BYTES + len(self.input) + sum(map(len, self.output)) + len(self.response)


class ResponseStore:
    """When it is full, the tenant that holds most loses what it used least recently. Safe for threads."""

    def __init__(self, max_bytes: int = STORE_BYTES) -> None:
        self._max_bytes = max_bytes
        self._entries: dict[str, OrderedDict[str, StoredResponse]] = {}  # by tenant
        self._held: Counter[str] = Counter()
        self._lock = threading.Lock()

    def put(self, tenant: str, response_id: str, entry: StoredResponse) -> None:
        with self._lock:
            self._entries.setdefault(tenant, OrderedDict())[response_id] = entry
            self._held[tenant] += entry.num_bytes
            while self._held.total() > self._max_bytes:
                largest = max(self._held, key=self._held.__getitem__)
                self._held[largest] -= self._entries[largest].popitem(last=False)[1].num_bytes

    def get(self, tenant: str, response_id: str) -> StoredResponse | None:
        with self._lock:
            if entry := self._entries.get(tenant, OrderedDict()).get(response_id):
                self._entries[tenant].move_to_end(response_id)
            return entry

    def pop(self, tenant: str, response_id: str) -> StoredResponse | None:
        with self._lock:
            if entry := self._entries.get(tenant, OrderedDict()).pop(response_id, None):
                self._held[tenant] -= entry.num_bytes
            return entry
