"""Finds tool calls in a reply, as the text streams. A `CallFormat` says how the model writes them."""

import json
import re
import secrets
from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from radixserve.handler.api.parsers.arguments import decode, read_json, read_pairs
from radixserve.handler.api.parsers.formats import HERMES, ID, LLAMA, NAME, CallFormat
from radixserve.handler.api.parsers.scanner import Reader, Scanner
from radixserve.handler.api.parsers.schema_types import argument_types

_AFTER_JSON = re.compile(r"[\s\],;]*")
_JSON_NAME = re.compile(r'[^"]*')
_ID = re.compile(r"[a-zA-Z0-9]*")
_NAME_CHARACTER = re.compile(r"[\w-]")


@dataclass
class CallDelta:
    index: int
    name: str | None  # given in a call's first delta only, as is the id
    arguments: str = ""
    id: str = ""  # unique, of letters and digits. It ends with the model's own, if the model writes one


class ToolCallParser:
    """What turns out not to call a tool stays content. How the text is cut makes no difference."""

    def __init__(
        self,
        tools: Mapping[str, Mapping[str, Any]],
        call_format: CallFormat = HERMES,
        takes_bare_json: bool = True,
    ) -> None:
        """`tools` has the schema of each one's parameters, by its name."""
        self.num_calls = 0
        self.is_inside_arguments = False
        self._tools = tools
        self._format = call_format
        in_json = [each for each in (call_format, HERMES, LLAMA) if each.is_json]
        self._json_openers = [marker for each in in_json for marker in each.markers]
        self._json_closers = [tag for each in in_json if (tag := (each.tail + each.closing).lstrip("}]\n"))]
        self._markers = (*call_format.framing, *((*call_format.markers, *HERMES.markers) if tools else ()))
        self._scanner = Scanner()
        self._found: list[tuple[CallDelta | None, list[str]]] = []  # runs of content and of arguments
        self._reader = self._read_reply(takes_bare_json)

    def feed(self, text: str, *, is_last: bool) -> list[str | CallDelta]:
        """The content and the pieces of calls that `text` adds, in their order."""
        self._scanner.feed(text, is_last)
        next(self._reader, None)
        found, self._found = self._found, []
        for call, pieces in found:
            if call:
                call.arguments = "".join(pieces)
        return [call or "".join(pieces) for call, pieces in found]

    def _read_reply(self, takes_bare_json: bool) -> Reader[None]:
        scanner = self._scanner
        if self._tools and not (yield from self._read_calls()) and takes_bare_json:
            yield from self._read_json_calls()
        while marker := (yield from scanner.until(self._markers, self._say)):
            start = scanner.position
            if marker in self._format.framing:
                scanner.position += len(marker)
            elif not (yield from self._read_calls()):
                yield from self._read_json_calls()
            if scanner.position == start:
                self._say((yield from scanner.next()))

    def _read_calls(self) -> Reader[bool]:
        """Those whose names stand outside their arguments. Takes nothing unless there is one."""
        scanner, own = self._scanner, self._format
        start, num_earlier = scanner.position, self.num_calls
        if not own.is_json and (yield from scanner.take(own.opening)):
            while name := (yield from self._read_head()):
                yield from self._read_arguments(name)
                scanner.ran_out = False
                for line in (*own.tail.splitlines(), own.separator or ""):  # a model may leave one out
                    yield from scanner.take(line)
        if self.num_calls == num_earlier:
            scanner.position = start
            return False
        yield from scanner.take(own.closing)
        scanner.drop_cut_tag()
        yield from scanner.run()
        return True

    def _read_head(self) -> Reader[str]:
        scanner, start = self._scanner, self._scanner.position
        for head in self._format.heads:
            before, _, after = head.partition(NAME)
            scanner.position = start
            if not (yield from scanner.take(before)):
                continue
            yield from scanner.run()
            name = yield from scanner.exact(*sorted(self._tools, key=len, reverse=True))
            if not name or _NAME_CHARACTER.match((yield from scanner.peek())):
                continue
            before_id, has_id, after_id = after.partition(ID)
            if not (yield from scanner.take(before_id)):
                continue
            own_id = (yield from scanner.run(_ID)) if has_id else ""
            if (yield from scanner.take(after_id)):
                self._start_call(name, own_id[-9:])
                return name
        scanner.position = start
        return ""

    def _read_arguments(self, name: str) -> Reader[None]:
        scanner, own = self._scanner, self._format
        if own.syntax:
            types_of = partial(argument_types, self._tools[name])
            is_whole = yield from read_pairs(scanner, self._add, own.syntax, own.tail, types_of)
        else:
            yield from scanner.run()
            if (first := (yield from scanner.peek())) in ("{", ""):
                is_whole = yield from read_json(scanner, self._add)
            else:
                self._add("{}")
                is_whole = bool(first)
        self.is_inside_arguments = not is_whole

    def _read_json_calls(self) -> Reader[None]:
        """Objects with a `name`, and `arguments` or `parameters`. Models slip with the marks around them."""
        scanner = self._scanner
        while True:
            start = scanner.position
            while (yield from scanner.run()) or (yield from scanner.exact(*self._json_openers, "[")):
                pass
            if (yield from scanner.peek()) != "{" or not (yield from self._read_json_call()):
                self._say(scanner.since(start))
                return
            scanner.ran_out = False
            while (yield from scanner.run(_AFTER_JSON)) or (yield from scanner.exact(*self._json_closers)):
                pass
            scanner.drop_cut_tag()

    def _read_json_call(self) -> Reader[bool]:
        scanner, start = self._scanner, self._scanner.position
        if name := (yield from self._read_json_head()):
            self._start_call(name)
            self.is_inside_arguments = not (yield from read_json(scanner, self._add))
            yield from read_json(scanner, len, closers="}")
            return True
        # The keys came in another order, so only the whole object tells.
        scanner.position = start
        pieces: list[str] = []
        yield from read_json(scanner, pieces.append, commits=False)
        if not isinstance(call := decode("".join(pieces)), dict):
            return False
        no_arguments: object = {} if call.keys() <= {"name", "type"} else None
        name, arguments = call.get("name"), call.get("arguments", call.get("parameters", no_arguments))
        if not (isinstance(name, str) and name in self._tools and isinstance(arguments, dict | str)):
            return False
        self._start_call(name)
        self._add(arguments if isinstance(arguments, str) else json.dumps(arguments, ensure_ascii=False))
        self.is_inside_arguments = False
        return True

    def _read_json_head(self) -> Reader[str | None]:
        scanner = self._scanner
        if not (yield from scanner.take("{")):
            return None
        yield from scanner.take('"type": "function",')
        if not (yield from scanner.take('"name": "')):
            return None
        spelled = yield from scanner.run(_JSON_NAME)
        while spelled.endswith("\\") and (yield from scanner.exact('"')):
            spelled += '"' + (yield from scanner.run(_JSON_NAME))
        if not (isinstance(name := decode(f'"{spelled}"'), str) and name in self._tools):
            return None
        if (yield from scanner.take('", "arguments":')) or (yield from scanner.take('", "parameters":')):
            yield from scanner.run()
            return name if (yield from scanner.peek()) == "{" else None
        return None

    def _start_call(self, name: str, own_id: str = "") -> None:
        self._found.append((CallDelta(self.num_calls, name, id=secrets.token_hex(12) + own_id), []))
        self.num_calls += 1
        self.is_inside_arguments = True

    def _add(self, arguments: str) -> None:
        if arguments:
            if not self._found:
                self._found.append((CallDelta(self.num_calls - 1, None), []))
            self._found[-1][1].append(arguments)

    def _say(self, text: str) -> None:
        if text:
            if not self._found or self._found[-1][0]:
                self._found.append((None, []))
            self._found[-1][1].append(text)
