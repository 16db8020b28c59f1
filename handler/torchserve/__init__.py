"""What runs inside a TorchServe worker."""

SUPPORTED_VERSION = "0.12.0"
# A URL needs a version before a path can follow. With the path in this header instead, TorchServe picks the
# default version for each request.
PATH_HEADER = "x-radixserve-path"
# TorchServe tells a handler no method, so its fixes and the gateway put DELETE in this header.
METHOD_HEADER = "x-http-method-override"
