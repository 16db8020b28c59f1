"""Granite: Llama with four multipliers."""

from typing import Any

from radixserve.engine.models.families.llama import Llama


class Granite(Llama):
    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.embedding_scale, self.score_scale = config.embedding_multiplier, config.attention_multiplier
        self.residual_scale, self.logit_divisor = config.residual_multiplier, config.logits_scaling
