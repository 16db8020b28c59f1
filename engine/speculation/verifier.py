"""The one verifier. Plain decoding is its case of an empty tree."""

from collections.abc import Sequence

from radixserve.engine.requests.choice import Choice
from radixserve.engine.runner.sampler import Sample
from radixserve.engine.scheduler.draft_tree import ROOT, DraftTree


def accept_path(choice: Choice, draft: DraftTree, samples: Sequence[Sample]) -> tuple[list[int], int | None]:
    """Append the target's tokens for as long as the draft foresaw them.

    `samples` has the target's draw after the root and after each node, made with the noise and the rules
    of that node's position and path, so the tokens are those of plain decoding whatever the draft is.
    Returns the accepted nodes, and the position from which a jump retokenized the reply, if one did.
    """
    path: list[int] = []
    node = ROOT
    while True:
        sample, length = samples[1 + node], len(choice.token_ids)
        retokenized_from = choice.accept(sample.token_id, sample.scores, follows_draft=node != ROOT)
        child = draft.find_child(node, sample.token_id)
        if child is None or retokenized_from is not None:
            return path, retokenized_from
        path.append(child)
        if choice.finish_reason or len(choice.token_ids) > length + 1:  # a jump ends the path too
            return path, None
        node = child
