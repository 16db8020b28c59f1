"""Medusa (Cai et al., 2024): head k guesses the token k places after the root, from one hidden state."""

import re

from torch import Tensor

from radixserve.engine.models.decoder import Decoder
from radixserve.engine.speculation.heads.head import Head
from radixserve.engine.speculation.heads.layers import Guesses, Layer, LayerLoader, Readout
from radixserve.engine.speculation.heads.tree import Expand, Level, TreeShape

# Without the prefix in a file of heads alone, and with it in a whole model's.
_TENSOR_NAME = re.compile(r"(?:medusa_heads?\.)?(\d+\.\d+\..+)")


class Medusa(Head):
    def __init__(self, load: LayerLoader, target: Decoder, max_nodes: int | None) -> None:
        checkpoint = load.checkpoint
        hidden_size, vocab_size = target.config.pretrained.hidden_size, target.config.vocab_size
        named = ((_TENSOR_NAME.fullmatch(name), tensor) for name, tensor in checkpoint.tensors.items())
        checkpoint.tensors = {match[1]: tensor for match, tensor in named if match}
        if not checkpoint.tensors:
            checkpoint.refuse("it has no tensor 0.0.linear.weight")
        # The authors' own uploads have more heads than their medusa_num_heads says.
        num_heads = 1 + max(int(name.partition(".")[0]) for name in checkpoint.tensors)
        num_blocks = checkpoint.size("medusa_num_layers", 1, lowest=0)
        super().__init__(
            TreeShape.read(checkpoint, "medusa_choices", num_heads), max_nodes, load.backend.device
        )
        self._heads: list[tuple[Layer, Readout]] = []
        for head in range(num_heads):
            blocks = load.residual_blocks(str(head), num_blocks, hidden_size)
            if f"{head}.{num_blocks}.weight" in checkpoint.tensors:
                readout = load.shortlisted_readout(f"{head}.{num_blocks}", vocab_size, hidden_size)
            else:  # the authors' second version of the format
                readout = Readout(target.logits)
            self._heads.append((blocks, readout))
        checkpoint.check_all_taken()

    def _start(self, states: Tensor, positions: Tensor, slots: Tensor, max_kv_len: int) -> Expand:
        def expand(level: Level, count: int) -> Guesses:
            blocks, readout = self._heads[level.depth]
            probabilities, token_ids = readout.guess(blocks(states), count)
            return level.repeat(probabilities), level.repeat(token_ids)

        return expand
