"""Block hashes and block ranges: how KV is named and addressed outside a pool."""

import hashlib
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from radixserve.engine.cache.block_table import CacheEntry

HASH_BYTES = 16


def hash_blocks(salt: int, keys: Sequence[int], page_size: int, parent: bytes | None = None) -> list[bytes]:
    """The hashes of the full blocks of `keys`, after the block with hash `parent` or from the start.

    They name entries on disk, so this definition is part of the format in docs/cache.md.
    """
    hashes = []
    parent = parent or _chain(b"", [salt])
    for start in range(0, len(keys) - page_size + 1, page_size):
        parent = _chain(parent, keys[start : start + page_size])
        hashes.append(parent)
    return hashes


def hash_partial_block(salt: int, hashes: Sequence[bytes], keys: Sequence[int]) -> list[bytes]:
    """The hash of the `keys` that follow the full blocks with `hashes`, unless there are none."""
    return hash_blocks(salt, keys, len(keys), hashes[-1] if hashes else None) if keys else []


def _chain(parent: bytes, keys: Sequence[int]) -> bytes:
    return hashlib.sha256(parent + ",".join(map(str, keys)).encode()).digest()[:HASH_BYTES]


@dataclass(frozen=True)
class BlockRange:
    """An immutable view of some of a sequence's blocks, in one pool.

    Blocks that the pool's window has dropped are left out, and the pool of recurrent states has only a
    checkpoint's last block. It holds no reference to its pages, so their contents must be copied before the
    next step writes any KV.
    """

    pool: int
    _hashes: tuple[bytes, ...]
    _ids: tuple[tuple[int | None, ...], ...]  # for each pool
    _storage: Sequence[Any]  # for each pool, its pages by id

    @classmethod
    def of(
        cls,
        entry: CacheEntry,
        storage: Sequence[Any],
        first: int = 0,
        hashes: Sequence[bytes] | None = None,
    ) -> "BlockRange":
        """The entry's blocks in pool 0: all of them, or those that follow `first` reused ones.

        They are full blocks, unless the entry is a checkpoint or comes with the `hashes` of all that it
        holds, as a receiver's does. Then its recurrent state goes with the last.
        """
        state = entry.state if hashes or entry.checkpoint_hashes else None
        hashes = hashes or entry.checkpoint_hashes or entry.hashes
        ids = [table.pages[first : len(hashes)] for table in entry.tables]
        if len(storage) > len(ids):
            ids.append([*[None] * (len(hashes) - 1), state][first : len(hashes)])
        return cls(0, tuple(hashes[first:]), tuple(map(tuple, ids)), storage)

    @property
    def ids(self) -> list[int]:
        return [page for page in self._ids[self.pool] if page is not None]

    @property
    def hashes(self) -> list[bytes]:
        pairs = zip(self._hashes, self._ids[self.pool], strict=True)
        return [block for block, page in pairs if page is not None]

    def __len__(self) -> int:
        return len(self.ids)

    def __iter__(self) -> Iterator[Any]:
        """Each block's bytes, as a view of the pool."""
        return (self._storage[self.pool][page] for page in self.ids)

    def in_pool(self, pool: int) -> "BlockRange":
        """The same positions in another pool."""
        return replace(self, pool=pool)

    def select(self, wanted: Container[bytes]) -> "BlockRange":
        """Only the blocks that a receiver has named."""
        kept = [index for index, block in enumerate(self._hashes) if block in wanted]
        ids = tuple(tuple(pages[index] for index in kept) for pages in self._ids)
        return replace(self, _hashes=tuple(self._hashes[index] for index in kept), _ids=ids)
