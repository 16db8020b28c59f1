"""LoRA adapters: their folders, which one a request uses, and the pool of those that are loaded."""
