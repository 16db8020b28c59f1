"""What runs inside a TorchServe worker."""

SUPPORTED_VERSION = "0.12.0"
# A URL needs a version before a path can follow. With the path in this header instead, TorchServe picks the
# default version for each request.
PATH_HEADER = "x-radixserve-path"
