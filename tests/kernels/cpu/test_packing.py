"""Where packed matrices lie in memory."""

from itertools import groupby

from radixserve.kernels.cpu.packing import Packer

MIB = 2**20


def test_mappings_grow_to_a_limit_and_a_larger_matrix_gets_its_own():
    packer = Packer(1, "float32")
    storages = [packer._allocate(size * MIB).untyped_storage() for size in [32] * 22 + [300]]
    mappings = [next(alike) for _, alike in groupby(storages, lambda storage: storage.data_ptr())]
    assert [mapping.nbytes() // MIB for mapping in mappings] == [64, 128, 256, 256, 300]
