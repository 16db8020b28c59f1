"""Beam search inside the scheduler. Each beam is a sequence, and a new one forks its parent's pages."""

from collections.abc import Mapping

from radixserve.engine.core.live_requests import LiveRequests
from radixserve.engine.requests.choice import Choice
from radixserve.engine.sampling.beam_search import BeamSearch, Candidates
from radixserve.engine.scheduler.scheduler import Scheduler


class Beams:
    """While a search runs, its request's choices are the beams. At its end they are the best replies."""

    def __init__(self, scheduler: Scheduler[Choice], requests: LiveRequests) -> None:
        self._scheduler, self._requests = scheduler, requests

    def take(self, found: Mapping[Choice, tuple[int, Candidates]]) -> None:
        """For some beams, the token that the sampler drew and counted, and the candidates."""
        for beam, (drawn, candidates) in found.items():
            beam.candidates = candidates
            beam.recount([drawn], -1)
            self._scheduler.record_tokens(beam)
        for request_id in dict.fromkeys(beam.request.request_id for beam in found):
            beams = self._requests.by_id[request_id]
            if all(beam.candidates for beam in beams):
                beams[:] = self._advance(beams)
            else:  # some had no room in this step, and get that of the others
                for beam in (each for each in beams if each.candidates):
                    self._scheduler.finish(beam)

    def _advance(self, beams: list[Choice]) -> list[Choice]:
        request, search = beams[0].request, beams[0].search
        assert search is not None
        parents = [beams[index] for index in search.advance([beam.candidates or ((), ()) for beam in beams])]
        for beam in beams:
            beam.candidates = None
            if beam not in parents:
                self._scheduler.finish(beam, keep_kv=beam is beams[0] and not parents)
        if not parents:
            return [self._reply(beams[0], search, index) for index in range(request.params.n)]
        heirs: list[Choice] = []
        for parent in parents:
            heirs.append(
                parent if parent.is_live and parent not in heirs else parent.branch(0, parent.token_ids)
            )
            if heirs[-1] is not parent:
                self._scheduler.add_fork(parent, heirs[-1])
        for heir, running in zip(heirs, search.running, strict=True):
            heir.token_ids.append(running.token_ids[-1])
            heir.recount(running.token_ids[-1:], 1)
        return heirs

    def _reply(self, beam: Choice, search: BeamSearch, index: int) -> Choice:
        """If bans have left fewer replies than were asked for, the last is repeated."""
        reply = beam.branch(index, beam.request.prompt_ids)
        for token_id in search.ended[min(index, len(search.ended) - 1)].token_ids:
            reply.accept(token_id, None)
        self._requests.record_tokens(reply)
        return reply
