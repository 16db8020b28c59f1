"""Rewrite GGUF files with the `gguf` package."""

import tarfile

import gguf
import numpy as np

from tests.engine.models.gguf.converted import ARCHIVE

Kind = gguf.GGMLQuantizationType


def extract(folder):
    with tarfile.open(ARCHIVE) as archive:
        archive.extractall(folder, filter="data")
    return folder


def rewrite(
    source, target, change=lambda name, values: (values, Kind.F32), fields=None, added=(), **splitting
):
    """`change` gives a tensor's new data and type, and a field of None is left out."""
    reader = gguf.GGUFReader(source)
    own = {key: field.contents() for key, field in reader.fields.items() if not key.startswith("GGUF.")}
    own |= fields or {}
    writer = gguf.GGUFWriter(target, own.pop("general.architecture"), **splitting)
    for key, value in own.items():
        if value not in (None, []):
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
    for tensor in reader.tensors:
        data, kind = change(tensor.name, np.array(tensor.data))
        writer.add_tensor(tensor.name, data, raw_dtype=kind)
    for name, values in dict(added).items():
        writer.add_tensor(name, values)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return target


def quantizing(choose_kind, and_back=False):
    """A change that quantizes every matrix that it can."""

    def change(name, values):
        if values.ndim == 1 or values.shape[-1] % 32 or "bias" in name:
            return values, Kind.F32
        codes = gguf.quantize(values, kind := choose_kind(name))
        return (gguf.dequantize(codes, kind), Kind.F32) if and_back else (codes, kind)

    return change
