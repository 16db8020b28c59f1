"""Stable API keys, each of which names a tenant. The launcher imports this, so it needs no torch."""

import math
import re
from collections.abc import Iterator, Mapping
from pathlib import Path

import charset_normalizer

from radixserve.engine.types.errors import StartupError

KEYS_VARIABLE = "RADIXSERVE_API_KEYS"
MIN_KEY_LENGTH = 16

_TENANT = re.compile(r"[\w.@-]{1,64}")
_KEY = re.compile(r"[A-Za-z0-9._~+/=-]+")  # what a bearer token may hold
_COMMENT = re.compile(r"(^|\s)#.*")
# Keys look like noise, so a free guess takes some ASCII files for Chinese. UTF-16 and 32 need their BOM.
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "latin_1"]


def read_keys(path: str | None, environ: Mapping[str, str]) -> dict[str, str]:
    """The tenant of each key in the file and the variable. Empty only if neither is given.

    Both hold `TENANT:KEY` entries, parted by line breaks or commas. No error quotes one.
    """
    sources = {}
    if path is not None:
        sources[f"api_keys_file {path}"] = _read_text(path)
    if KEYS_VARIABLE in environ:
        sources[KEYS_VARIABLE] = environ[KEYS_VARIABLE]
    tenants: dict[str, str] = {}
    for source, text in sources.items():
        entries = list(_entries(text))
        if not entries:
            raise StartupError(f"{source} holds no key: write TENANT:KEY in it, or leave it unset")
        for place, entry in entries:
            tenant, key = _split(entry, f"{source}, {place}")
            if tenants.setdefault(key, tenant) != tenant:
                raise StartupError(f"{source}, {place}: another tenant already has this key")
    return tenants


def _read_text(path: str) -> str:
    try:
        file = Path(path).expanduser()
        return str(charset_normalizer.from_path(file, threshold=math.inf, cp_isolation=_ENCODINGS).best())
    except OSError as error:
        raise StartupError(f"can't read api_keys_file {path}: {error.strerror}") from None


def _entries(text: str) -> Iterator[tuple[str, str]]:
    for number, line in enumerate(re.split(r"\r\n?|\n", text), start=1):
        entries = [entry.strip() for entry in _COMMENT.sub("", line.lstrip("\ufeff")).split(",")]
        for position, entry in enumerate(entries, start=1):
            if entry:
                yield f"line {number}" + (f", entry {position}" if len(entries) > 1 else ""), entry


def _split(entry: str, place: str) -> tuple[str, str]:
    tenant, colon, key = (part.strip() for part in entry.partition(":"))
    if not colon:
        raise StartupError(f"{place}: write TENANT:KEY")
    if not _TENANT.fullmatch(tenant):
        raise StartupError(f"{place}: a tenant's name is 1 to 64 letters, digits and . @ _ -")
    if len(key) < MIN_KEY_LENGTH or not _KEY.fullmatch(key):
        raise StartupError(
            f"{place}: a key is at least {MIN_KEY_LENGTH} ASCII letters, digits and . _ ~ + / = -"
        )
    return tenant, key
