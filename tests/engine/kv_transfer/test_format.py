"""Version 1 of the disk format. If one of these fails, users' caches no longer open: add a version."""

import hashlib
import struct
import zlib

import numpy as np
import pytest
import torch

from radixserve.engine.kv_transfer import disk_format
from radixserve.engine.kv_transfer.connector import describe_layout
from radixserve.engine.kv_transfer.tier import BlockKey
from radixserve.kernels.interface import AttentionSpec, KVPool, LayerCache, PoolSpec
from radixserve.kernels.testing.synthetic import Chunk, batch_of
from tests.engine.helpers import gpu_style_platform, make_engine, triton_platform

PAGE_DIGESTS = {
    ("cpu", "float16"): "5b0008ce594dde8d",
    ("cpu", "int8"): "5bc40185d148ff73",
    ("triton", "float16"): "74eeceedbe147134",
    ("triton", "int8"): "2d383f5869375940",
}


def test_an_entry_laid_out_as_documented_opens():
    model, key, page = b"m" * 32, BlockKey(b"h" * 16, 1), bytes(range(200))
    header = (
        b"RADIXKV\n"
        + struct.pack("<II", 1, 1)
        + model
        + key.hash
        + struct.pack("<QII", 200, zlib.crc32(page), 0)
    )
    assert disk_format.header(model, key, np.frombuffer(page, np.uint8)) == header
    assert disk_format.decode(header + page, model, key, 200).tobytes() == page
    assert disk_format.file_name(key) == "68" * 16 + "-1.kv"


def test_a_models_fingerprint_stays_the_same(tiny_model, tmp_path):
    engine = make_engine(tiny_model)
    (tmp_path / "model.safetensors").write_bytes(b"weights")
    layout = describe_layout(engine.settings, engine.runner.forward)
    assert disk_format.fingerprint([tmp_path / "model.safetensors"], layout).hex()[:12] == "231b88d5f977"


@pytest.mark.parametrize(("name", "kv_dtype"), PAGE_DIGESTS)
def test_a_pages_bytes_stay_the_same(name, kv_dtype):
    backend = (gpu_style_platform() if name == "cpu" else triton_platform()).backend
    spec, device = PoolSpec(2, 2, 16, 32, kv_dtype), backend.device
    pages = torch.zeros(1, backend.page_bytes(spec), dtype=torch.uint8, device=device)
    pool = KVPool(spec, pages, torch.zeros(1, 1, dtype=torch.int32, device=device))
    heads = (torch.arange(32 * 6 * 16.0) % 251 - 125).view(32, 6, 16)
    heads[:, :, 0] = 127  # every value is then exact in every format, on any device
    batch = batch_of([Chunk(0, 0, 32)], device)
    backend.attend(heads.view(32, -1).to(device), AttentionSpec(2, 2, 16, 1e-4), LayerCache(pool, 1), batch)
    assert hashlib.sha256(pages.cpu().numpy()).hexdigest()[:16] == PAGE_DIGESTS[name, kv_dtype]
