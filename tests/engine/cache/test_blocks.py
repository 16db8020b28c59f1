import hashlib

import torch

from radixserve.engine.cache.blocks import BlockRange, hash_blocks
from radixserve.engine.cache.events import KVEventLog
from tests.engine.cache.fake_device import make_cache


def test_a_hash_is_as_documented_and_covers_the_salt_and_all_earlier_keys():
    root = hashlib.sha256(b"0").digest()[:16]
    first = hashlib.sha256(root + b"1,2").digest()[:16]
    assert hash_blocks(0, [1, 2, 3, 4, 5], 2) == [first, hashlib.sha256(first + b"3,4").digest()[:16]]
    variants = [(0, [1, 2, 3, 4]), (1, [1, 2, 3, 4]), (0, [9, 2, 3, 4]), (0, [1, 2, 3, 4 + 2**64])]
    assert len({hash_blocks(salt, keys, 2)[-1] for salt, keys in variants}) == 4


def test_a_range_is_a_view_that_keeps_its_subset_across_pools():
    cache = make_cache(8, [None, 5])
    storage = [torch.zeros(8, 3), torch.zeros(8, 3)]
    entry = cache.match_prefix(0, [])
    cache.reserve(entry, 0, 18)
    cache.cache_tokens(entry, range(18))
    cache.slide_windows(entry, keep_before=0)
    hashes = hash_blocks(0, range(18), 4)

    everything, new = BlockRange.of(entry, storage), BlockRange.of(entry, storage, first=2)
    assert (everything.hashes, new.hashes, new.ids) == (hashes, hashes[2:], entry.tables[0].pages[2:4])
    assert everything.in_pool(1).hashes == hashes[3:]
    assert everything.select({hashes[0], hashes[3], b"unknown"}).hashes == [hashes[0], hashes[3]]
    assert everything.select({hashes[0]}).in_pool(1).ids == []
    for page in new.in_pool(1):
        page += 1
    assert storage[1].sum(1).nonzero().flatten().tolist() == [entry.tables[1].pages[3]]
    cache.discard(entry)
    assert len(new) == 2


def test_a_reader_that_fell_behind_or_outlived_the_engine_starts_afresh():
    log = KVEventLog(capacity=2)
    cursor = log.read()["cursor"]
    log.record("host", "stored", [b"a", b"b"])
    assert not log.read(cursor)["reset"]
    log.record("host", "removed", [b"a"])
    for stale in (cursor, KVEventLog().read()["cursor"], "nonsense", cursor + "9" * 5000):
        page = log.read(stale)
        assert (page["reset"], page["events"]) == (True, [{"tier": "host", "change": "stored", "hash": "62"}])
