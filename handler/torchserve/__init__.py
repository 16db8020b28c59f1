"""What runs inside a TorchServe worker."""

SUPPORTED_VERSION = "0.12.0"
