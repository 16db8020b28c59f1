"""Pages that another replica has sent."""

from collections import Counter

from radixserve.engine.kv_transfer.tier import BlockKey
from radixserve.engine.runner.page_mover import Page


class Inbox:
    """Received pages, until their requests have started. The engine restores from it as from a tier."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self._payloads: dict[str, dict[BlockKey, Page]] = {}

    def __contains__(self, key: BlockKey) -> bool:
        return self.get(key) is not None

    def get(self, key: BlockKey) -> Page | None:
        return next((pages[key] for pages in self._payloads.values() if key in pages), None)

    def hold(self, request_id: str, pages: dict[BlockKey, Page]) -> None:
        self._payloads = {**self._payloads, request_id: pages}  # a copy, as the restorer's thread reads it
        self.counts.update(received=1, received_pages=len(pages))

    def release(self, request_id: str) -> None:
        if request_id in self._payloads:
            self._payloads = {key: pages for key, pages in self._payloads.items() if key != request_id}

    def stats(self) -> dict[str, int]:
        return {
            **{name: self.counts[name] for name in ("received", "failed", "received_pages")},
            "restored_pages": self.counts["hits"],
            "held_pages": sum(map(len, self._payloads.values())),
        }
