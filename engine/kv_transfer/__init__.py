"""KV outside the pools: in host memory, on disk, and on its way between replicas."""
