# An example for torch-model-archiver's --config-file. `radixserve archive` writes the same.
radixserveFormat: 1

# One worker batches all requests. The handler refuses to start with other values for these three.
minWorkers: 1
maxWorkers: 1
continuousBatching: true

batchSize: 1024       # requests that the handler sees at once, running or waiting
maxBatchDelay: 1      # milliseconds, and only when idle; 0 would mean 100
responseTimeout: 120  # seconds for one engine step, not for a whole reply
startupTimeout: 1800  # seconds to download and load the model
maxRetryTimeoutInSec: 2000000  # how long to keep restarting a worker that fails

# For `tensor_parallel: 2` in the handler section, TorchServe must start a process for each rank:
# parallelType: tp
# torchrun: {nproc-per-node: 2, rdzv-backend: radixserve}

# The engine's settings: see docs/settings.md.
handler:
  # A Hugging Face id or an absolute path. Leave it out if --extra-files puts the weights in the archive.
  model: HuggingFaceTB/SmolLM2-135M-Instruct
