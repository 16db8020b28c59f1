"""Brings back the stored items that a request names."""

import re

import msgspec

from radixserve.engine.types.errors import RequestError
from radixserve.handler.api.core.errors import ApiError
from radixserve.handler.api.core.json_text import holding_the_gil
from radixserve.handler.api.openai.schema import MAX_MESSAGES
from radixserve.handler.api.responses.schema import Item
from radixserve.handler.api.responses.store import ResponseStore

MAX_RECALLED_BYTES = 32 * 2**20  # as much as a body can hold
WHY_GONE = "it was not stored, was deleted, made room for newer ones, or was lost when the server restarted"

_ITEM_ID = re.compile(r"[a-z]+_([0-9a-f]{32})(\d{1,6})", re.ASCII)


def item_id(prefix: str, response_id: str, index: int) -> str:
    """It says where the item is stored, so the store needs no index of items."""
    return f"{prefix}_{response_id.removeprefix('resp_')}{index}"


class History:
    """For one request, which may recall only so much."""

    def __init__(self, store: ResponseStore, tenant: str) -> None:
        self._store = store
        self._tenant = tenant
        self._num_bytes = 0

    def up_to(self, response_id: str | None) -> list[Item]:
        """The input and output of that response and of all before it, oldest first."""
        field, newest_first = "previous_response_id", list[Item]()
        while response_id is not None:
            if (entry := self._store.get(self._tenant, response_id)) is None:
                which = "an earlier response of its conversation," if newest_first else "the response"
                message = f"{field}: {which} {response_id[:100]!r} was not found: {WHY_GONE}"
                raise ApiError(
                    400, f"{message}. Send the whole conversation", field, "previous_response_not_found"
                )
            newest_first += reversed(self._decode(field, b"[%b]" % b",".join(entry.output)))
            newest_first += reversed(self._decode(field, entry.input))
            if len(newest_first) > MAX_MESSAGES:
                raise RequestError(field, f"its conversation has more than {MAX_MESSAGES:,} items")
            response_id = entry.previous_id
        return newest_first[::-1]

    def resolve(self, field: str, item: Item) -> Item:
        if item.kind != "item_reference":
            return item
        if found := _ITEM_ID.fullmatch(item.id or ""):
            entry, index = self._store.get(self._tenant, f"resp_{found[1]}"), int(found[2])
            if entry and index < len(entry.output):
                return self._decode(field, b"[%b]" % entry.output[index])[0]
        raise RequestError(field, f"the item {(item.id or '')[:100]!r} was not found: {WHY_GONE}")

    def _decode(self, field: str, items: bytes) -> list[Item]:
        self._num_bytes += len(items)
        if self._num_bytes > MAX_RECALLED_BYTES:
            raise RequestError(field, f"the stored items take more than {MAX_RECALLED_BYTES:,} bytes")
        with holding_the_gil():
            return msgspec.json.decode(items, type=list[Item])
