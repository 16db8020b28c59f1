"""One `/v1` address for all the models of a TorchServe. It passes requests on, and holds no engine logic."""
