"""From logits to tokens: penalties, grammars and logprobs."""
