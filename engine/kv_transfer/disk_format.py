"""One page of KV as a file. The format is described in docs/cache.md; a change needs a new version."""

import hashlib
import json
import re
import struct
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from radixserve.engine.kv_transfer.tier import BlockKey
from radixserve.engine.runner.page_mover import Page

FORMAT_VERSION = 1
_MAGIC = b"RADIXKV\n"
# The magic, the version, the pool, the fingerprint, the block's hash, the page's size and its CRC-32.
_HEADER = struct.Struct("<8sII32s16sQI4x")
_NAME = re.compile(r"([0-9a-f]{32})-(\d{1,3})\.kv")


def fingerprint(files: Sequence[Path], layout: Mapping[str, Any]) -> bytes:
    """A digest of all that a page's bytes depend on besides its tokens."""
    digests = {}
    for path in files:
        with path.open("rb") as file:
            digests[path.name] = hashlib.file_digest(file, "sha256").hexdigest()
    return hashlib.sha256(json.dumps({"files": digests, "layout": layout}, sort_keys=True).encode()).digest()


def file_name(key: BlockKey) -> str:
    return f"{key.hash.hex()}-{key.pool}.kv"


def parse_name(name: str) -> BlockKey | None:
    match = _NAME.fullmatch(name)
    return BlockKey(bytes.fromhex(match[1]), int(match[2])) if match else None


def header(model: bytes, key: BlockKey, page: Page) -> bytes:
    return _HEADER.pack(_MAGIC, FORMAT_VERSION, key.pool, model, key.hash, page.nbytes, zlib.crc32(page.data))


def decode(content: bytes, model: bytes, key: BlockKey, page_bytes: int) -> Page:
    """The page in a file's content, or a ValueError that says what is wrong with it."""
    if len(content) != _HEADER.size + page_bytes:
        raise ValueError(f"it has {len(content)} bytes, not {_HEADER.size + page_bytes}")
    page = np.frombuffer(content, np.uint8, offset=_HEADER.size)
    found, expected = _HEADER.unpack_from(content), _HEADER.unpack(header(model, key, page))
    names = ("magic number", "version", "pool", "model fingerprint", "block hash", "size", "checksum")
    for name, actual, wanted in zip(names, found, expected, strict=True):
        if actual != wanted:
            raise ValueError(f"its {name} is wrong")
    return page
