"""Images: from a file in a message to embeddings in a prompt."""
