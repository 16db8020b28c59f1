"""Where packed matrices lie in memory."""

import mmap
from itertools import groupby

from radixserve.kernels.cpu.packing import Packer

MIB = 2**20


def test_mappings_grow_to_a_limit_and_a_larger_matrix_gets_its_own():
    packer = Packer(1, "float32")
    storages = [packer._allocate(size * MIB).untyped_storage() for size in [32] * 22 + [300]]
    mappings = [next(alike) for _, alike in groupby(storages, lambda storage: storage.data_ptr())]
    assert [mapping.nbytes() // MIB for mapping in mappings] == [64, 128, 256, 256, 300]


def test_a_full_mapping_gives_back_its_unused_end_and_nothing_else():
    packer = Packer(1, "float32")
    used, unused = packer._allocate(63 * MIB + 100).fill_(1), packer._free.fill_(1)
    packer._allocate(2 * MIB)
    assert used.all()
    assert not unused[mmap.PAGESIZE :].any()
