"""The forward pass of an encoder-decoder model."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from torch import Tensor

from radixserve.engine.models.encoder_decoder import EncoderDecoder
from radixserve.engine.requests.choice import Choice
from radixserve.engine.runner.forward import ForwardPass
from radixserve.engine.scheduler.batch import ScheduledRequests
from radixserve.engine.scheduler.sequence import S
from radixserve.kernels.transfer import upload


class EncoderDecoderPass(ForwardPass):
    """Runs the encoder for each chunk that starts in its input, and the decoder on the rest of the step."""

    model: EncoderDecoder

    def run(
        self, step: ScheduledRequests[S], rows: Sequence[int], eager: bool = False, padded: bool = False
    ) -> Tensor:
        self.kv_store.prepare(step)
        context, is_decoded = [], [True] * len(step.generation)
        for chunk in step.context:
            start = chunk.start
            if isinstance(chunk.sequence, Choice) and (source := chunk.sequence.request.encoder_input):
                if start < source.length:
                    self.model.encode(upload(source.values, self._device), chunk.sequence.slot, start)
                start = max(start, source.size)
            context.append(replace(chunk, start=start))
            is_decoded += [False] * (start - chunk.start) + [True] * (chunk.stop - start)
        places = np.cumsum(is_decoded) - 1
        return super().run(replace(step, context=context), places[list(rows)].tolist(), eager, padded)
