"""TorchServe's own gRPC stubs, compiled from the .proto files in its jar."""

import sys
import zipfile
from functools import cache
from importlib import import_module
from importlib.resources import files
from pathlib import Path
from tempfile import TemporaryDirectory
from types import ModuleType

from grpc_tools import protoc

_PROTOS = ("inference.proto", "management.proto", "google/rpc/status.proto")


@cache
def load_stubs() -> dict[str, ModuleType]:
    """By name: inference_pb2, inference_pb2_grpc, and the same two for management."""
    with TemporaryDirectory() as folder:
        with zipfile.ZipFile(str(files("ts") / "frontend/model-server.jar")) as jar:
            jar.extractall(folder, _PROTOS)
        options = [f"-I{folder}", f"-I{files('grpc_tools') / '_proto'}"]
        if protoc.main(
            ["protoc", *options, f"--python_out={folder}", f"--grpc_python_out={folder}", *_PROTOS]
        ):
            raise RuntimeError("protoc can't compile TorchServe's .proto files")
        sys.path.append(folder)
        try:
            return {path.stem: import_module(path.stem) for path in Path(folder).glob("*.py")}
        finally:
            sys.path.remove(folder)
