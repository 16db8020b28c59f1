"""GGUF files: their config, tokenizer and tensors, in the terms that transformers' folders have."""
