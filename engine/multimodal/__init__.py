"""A language model together with what reads its prompts, and images on their way to embeddings."""
