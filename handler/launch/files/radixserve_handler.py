"""The file to give torch-model-archiver as --handler. TorchServe wants a class defined right here."""

from radixserve.handler.torchserve.adapter import Handler


class RadixServeHandler(Handler):
    pass
