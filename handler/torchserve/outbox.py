"""Decides what each open request is sent at the end of a call, so that no reply crowds out the others."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from radixserve.handler.torchserve.callers import DROP_CLIENT, Caller, Piece, identify_caller

if TYPE_CHECKING:
    from radixserve.handler.api.server.service import Service

# The front end parses a call's answer from the start each time that more of it arrives.
CALL_BYTES = 4 << 20
_SMALL_BYTES = 16 << 10  # so much always goes, even when large replies have filled the call
# What the worker keeps for all the clients that are behind with their reading.
BACKLOG_BYTES = 256 << 20


class Outbox:
    def __init__(self, service: "Service") -> None:
        self._service = service
        self._callers: dict[str, Caller] = {}

    @property
    def has_blocked_caller(self) -> bool:
        return any(caller.is_blocked for caller in self._callers.values())

    def keep_only(self, request_ids: Sequence[str]) -> None:
        """A missing id is the only sign of a disconnect."""
        self._service.close_all_but(request_ids)
        self._callers = {each: self._callers[each] for each in request_ids if each in self._callers}

    def note(self, request_id: str, headers: Mapping[str, Any], parameters: Mapping[str, Any]) -> None:
        """`headers` is empty unless the request is new or they have changed."""
        if request_id not in self._callers:
            self._callers[request_id] = caller = identify_caller(headers)
            self._service.open(request_id, caller.read(headers, parameters))
        if headers:
            self._callers[request_id].note_headers(headers)

    def take_pieces(self, request_ids: Sequence[str]) -> list[Piece | None]:
        dropped = self._furthest_behind()
        pieces: list[Piece | None] = []
        room = CALL_BYTES
        for request_id in request_ids:
            piece = DROP_CLIENT if request_id == dropped else self._take_piece(request_id, room > 0)
            pieces.append(piece)
            if piece:
                room -= len(piece.body)
                if piece.kind != "more":
                    self._service.close(request_id)
                    del self._callers[request_id]
        return pieces

    def _take_piece(self, request_id: str, has_room: bool) -> Piece | None:
        caller, reply = self._callers[request_id], self._service.reply(request_id)
        if reply is None or caller.is_blocked or (not has_room and reply.num_unsent_bytes > _SMALL_BYTES):
            return None
        return caller.take_piece(self._service[request_id], reply)

    def _furthest_behind(self) -> str | None:
        """None while the backlog is within its limit. One reply alone has `max_reply_bytes` as its limit."""
        backlogs = {
            request_id: reply.num_unsent_bytes
            for request_id, caller in self._callers.items()
            if caller.is_blocked and (reply := self._service[request_id].reply)
        }
        if len(backlogs) > 1 and sum(backlogs.values()) > BACKLOG_BYTES:
            return max(backlogs, key=backlogs.__getitem__)
        return None
