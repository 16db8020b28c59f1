"""TorchServe's gRPC ports, through its own stubs."""

import json
from urllib.parse import urlsplit

import grpc

from benchmarks.soaking.stubs import load_stubs

DEADLINE_SECONDS = 200


class Grpc:
    def __init__(self, server):
        self.server = server
        self.stubs = load_stubs()
        self.options = {"metadata": [("authorization", f"Bearer {server.key}")], "timeout": DEADLINE_SECONDS}
        self.inference = self.stubs["inference_pb2_grpc"].InferenceAPIsServiceStub(self._channel(3))
        self.management = self.stubs["management_pb2_grpc"].ManagementAPIsServiceStub(self._channel(4))

    def _channel(self, offset):
        address = f"127.0.0.1:{urlsplit(self.server.base_url).port + offset}"
        return grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)])

    def request(self, body, **inputs):
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        inputs = {"data": data, **{name: value.encode() for name, value in inputs.items()}}
        return self.stubs["inference_pb2"].PredictionsRequest(model_name=self.server.name, input=inputs)

    def call(self, body, **inputs):
        return self.inference.Predictions(self.request(body, **inputs), **self.options).prediction

    def start(self, body):
        return self.inference.StreamPredictions(self.request(body), **self.options)

    def stream(self, body):
        return [message.prediction for message in self.start(body)]


def events(body):
    *found, done, rest = body.split(b"\n\n")
    assert (done, rest) == (b"data: [DONE]", b"")
    return [json.loads(event.removeprefix(b"data: ")) for event in found]


def streamed_text(body):
    return "".join(event["choices"][0]["text"] for event in events(body))
