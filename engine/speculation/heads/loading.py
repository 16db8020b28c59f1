"""Builds the head that the settings name."""

from radixserve.engine.models.decoder import Decoder
from radixserve.engine.models.loading import quantization_of
from radixserve.engine.models.tensors import Tensors
from radixserve.engine.multimodal.source import ModelSource
from radixserve.engine.runner.graphs import Capture
from radixserve.engine.speculation.heads.checkpoint import HeadCheckpoint
from radixserve.engine.speculation.heads.eagle import MAX_DEPTH, Eagle
from radixserve.engine.speculation.heads.eagle_network import EagleNetwork
from radixserve.engine.speculation.heads.head import Head
from radixserve.engine.speculation.heads.layers import LayerLoader
from radixserve.engine.speculation.heads.medusa import Medusa
from radixserve.engine.speculation.heads.mtp_network import MtpNetwork
from radixserve.engine.speculation.heads.redrafter import ReDrafter
from radixserve.engine.speculation.heads.tree import TreeShape
from radixserve.engine.types.errors import StartupError
from radixserve.kernels.interface import Quantization

# On CPU a draft takes as long as its weights take to read, and rounding them can't change a reply.
CPU_QUANTIZATION: Quantization | None = "int8"
_MTP_NODES = 5  # these heads are trained to see only one to three tokens ahead


def load_head(source: ModelSource, target: object, capture: Capture | None) -> Head:
    head = _build(source, require_decoder(target, source.settings.speculative.method))
    head.use_graphs(capture)
    return head


def _build(source: ModelSource, target: Decoder) -> Head:
    options, device = source.settings.speculative, target.backend.device
    quantization = CPU_QUANTIZATION if device.type == "cpu" else None
    if options.method == "mtp":
        tensors, quantization = (
            Tensors(source.open_weights()),
            quantization_of(source.settings) or quantization,
        )
        network = MtpNetwork(tensors, target, source.context_length, quantization)
        return Eagle(network, TreeShape(MAX_DEPTH), options.max_nodes or _MTP_NODES, device)
    load = LayerLoader(HeadCheckpoint(options.model or "", options.method), target.backend, quantization)
    if options.method == "eagle":
        shape = TreeShape.read(load.checkpoint, "eagle_choices", MAX_DEPTH)
        return Eagle(EagleNetwork(load, target, source.context_length), shape, options.max_nodes, device)
    return (Medusa if options.method == "medusa" else ReDrafter)(load, target, options.max_nodes)


def require_decoder(target: object, method: str) -> Decoder:
    if not isinstance(target, Decoder):
        raise StartupError(
            f"{method} needs a model that runs on the engine's own decoder, and this one doesn't"
        )
    return target
