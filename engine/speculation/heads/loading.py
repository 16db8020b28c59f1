"""Builds the head that the settings name."""

from radixserve.engine.models.decoder import Decoder
from radixserve.engine.speculation.drafter import Drafter
from radixserve.engine.speculation.heads.checkpoint import HeadCheckpoint
from radixserve.engine.speculation.heads.eagle import Eagle
from radixserve.engine.speculation.heads.layers import LayerLoader
from radixserve.engine.speculation.heads.medusa import Medusa
from radixserve.engine.speculation.heads.redrafter import ReDrafter
from radixserve.engine.types.errors import StartupError
from radixserve.engine.types.settings import SpeculativeSettings
from radixserve.kernels.interface import Quantization

# On CPU a draft takes as long as its weights take to read, and rounding them can't change a reply.
CPU_QUANTIZATION: Quantization | None = "int8"


def load_head(options: SpeculativeSettings, target: object, context_length: int) -> Drafter:
    decoder = require_decoder(target, options.method)
    backend = decoder.backend
    checkpoint = HeadCheckpoint(options.model or "", options.method)
    load = LayerLoader(checkpoint, backend, CPU_QUANTIZATION if backend.device.type == "cpu" else None)
    if options.method == "eagle":
        return Eagle(load, decoder, context_length, options.max_nodes)
    return (Medusa if options.method == "medusa" else ReDrafter)(load, decoder, options.max_nodes)


def require_decoder(target: object, method: str) -> Decoder:
    if not isinstance(target, Decoder):
        raise StartupError(
            f"{method} needs a model that runs on the engine's own decoder, and this one doesn't"
        )
    return target
