"""Where a sequence's tokens stand and what they see, if not one after another: for images and encoders."""

from bisect import bisect_right
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray


@dataclass(frozen=True)
class TokenLayout:
    # [prompt tokens, 3]: the time, height and width that multimodal RoPE turns each token by.
    # Models with an encoder put their own numbers here.
    rope_positions: NDArray[np.int32] | None = None
    # The starts and stops, in order, of the runs of tokens that see each other. A chunk can't end in one.
    run_bounds: tuple[int, ...] = ()

    def round_up(self, stop: int) -> int:
        """The first place from `stop` on at which a chunk may end."""
        index = bisect_right(self.run_bounds, stop - 1)
        return self.run_bounds[index] if index % 2 else stop

    def describe(self, positions: NDArray[np.int32]) -> NDArray[np.int32]:
        """For each position, its three RoPE positions and the last position that it sees."""
        rows = np.repeat(positions[:, None], 4, 1)
        if (known := self.rope_positions) is not None:  # after the prompt, text goes on from its last token
            within = np.minimum(positions, len(known) - 1)
            rows[:, :3] = known[within] + (positions - within)[:, None]
        if self.run_bounds:
            index = np.searchsorted(self.run_bounds, positions, side="right")
            rows[:, 3] = np.where(index % 2, np.take(self.run_bounds, index, mode="clip") - 1, positions)
        return rows
