"""What `radixserve doctor` has to say about one subject."""

from typing import Literal, NamedTuple


class Finding(NamedTuple):
    verdict: Literal["ok", "warn", "FAIL"]
    subject: str
    text: str
    fix: str = ""

    def __str__(self) -> str:
        line = f"{self.verdict:<5} {self.subject:<8} {self.text}"
        return f"{line}\n{'':<15}To fix it, {self.fix}." if self.fix else line
