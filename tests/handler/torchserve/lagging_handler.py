"""An entry file that leaves a spare reply in TorchServe's queue, as a dying worker can."""

from ts.protocol.otf_message_handler import create_load_model_response

from radixserve.handler.torchserve.adapter import Handler


class LaggingHandler(Handler):
    def __init__(self):
        self.seen = set()

    def handle(self, batch, context):
        if not self.seen.issuperset(context.request_ids.values()):
            self.seen.update(context.request_ids.values())
            context.cl_socket.sendall(create_load_model_response(200, "spare"))
        return super().handle(batch, context)
