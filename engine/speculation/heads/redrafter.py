"""ReDrafter (Cheng et al., 2024): a beam search with a recurrent network over the drafted tokens."""

import torch
from torch import Tensor
from torch.nn.functional import silu

from radixserve.engine.models.decoder import Decoder
from radixserve.engine.speculation.heads.head import Head
from radixserve.engine.speculation.heads.layers import Guesses, LayerLoader
from radixserve.engine.speculation.heads.tree import Expand, Level, TreeShape

_MAX_DEPTH = 5  # as far as the authors train


class ReDrafter(Head):
    def __init__(self, load: LayerLoader, target: Decoder, max_nodes: int | None) -> None:
        super().__init__(TreeShape(_MAX_DEPTH), max_nodes, load.backend.device)
        checkpoint = load.checkpoint
        hidden_size, vocab_size = target.config.pretrained.hidden_size, target.config.vocab_size
        checkpoint.expect("hidden_size", hidden_size)
        checkpoint.expect("vocab_size", vocab_size)
        exit_size, num_blocks = checkpoint.size("exit_dim"), checkpoint.size("num_draft_layers", lowest=0)
        self._embed = target.embed
        self._recurrence = None
        if checkpoint.config.get("rnn"):
            self._recurrence = [load.linear(name, hidden_size, hidden_size) for name in ("rnn_w", "rnn_u")]
        is_projected = exit_size != 2 * hidden_size
        self._project = load.linear("input_proj", exit_size, 2 * hidden_size) if is_projected else None
        self._blocks = load.residual_blocks("lm_head", num_blocks, exit_size)
        self._readout = load.shortlisted_readout(f"lm_head.{num_blocks}", vocab_size, exit_size)
        checkpoint.check_all_taken()

    def _start(self, states: Tensor, positions: Tensor, slots: Tensor, max_kv_len: int) -> Expand:
        drafted = torch.zeros_like(states)

        def expand(level: Level, count: int) -> Guesses:
            nonlocal drafted
            drafted = self._advance(level.inherit(drafted), self._embed(level.token_ids))
            joined = torch.cat([level.repeat(states), drafted], dim=1)
            return self._readout.guess(
                self._blocks(self._project(joined) if self._project else joined), count
            )

        return expand

    def _advance(self, states: Tensor, embeddings: Tensor) -> Tensor:
        if self._recurrence is None:
            return states + embeddings
        from_token, from_state = self._recurrence
        return silu(from_token(embeddings) + from_state(states))
