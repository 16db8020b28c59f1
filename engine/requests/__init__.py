"""A request as the engine holds it: checked and tokenized, and then a choice for each of its replies."""
