"""The TorchServe adapter, the REST protocol and the command line."""
