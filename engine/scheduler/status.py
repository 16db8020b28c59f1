"""The life of a sequence, which is one choice of a request. Only the scheduler moves it on."""

from enum import Enum, auto


class SequenceStatus(Enum):
    NEW = auto()  # the scheduler hasn't been given it
    WAITING_FOR_PARENT = auto()  # it will fork from the request's first choice, once that has read the prompt
    WAITING = auto()  # in the queue, and has never run
    RUNNING = auto()  # it has a slot and pages, and is in every step
    PREEMPTED = auto()  # back in the queue with its tokens, and with what the prefix cache keeps of its KV
    FINISHED = auto()  # it has ended, been cancelled or failed, and holds nothing


_S = SequenceStatus
TRANSITIONS = {
    _S.NEW: (_S.WAITING, _S.WAITING_FOR_PARENT, _S.FINISHED),
    _S.WAITING_FOR_PARENT: (_S.RUNNING, _S.WAITING, _S.FINISHED),
    _S.WAITING: (_S.RUNNING, _S.FINISHED),
    _S.RUNNING: (_S.PREEMPTED, _S.FINISHED),
    _S.PREEMPTED: (_S.RUNNING, _S.FINISHED),
    _S.FINISHED: (),
}
