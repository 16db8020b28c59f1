"""The engine without HTTP: `bare_engine.py MODEL [KEY=VALUE]...`.

It prints a line once it has loaded. Then it answers each line "LABEL WORKLOAD ROUND" with a run in JSON.
"""

import sys
import time
import uuid
from collections.abc import Sequence
from itertools import islice

import msgspec

from radixserve.engine.core.engine import Engine
from radixserve.engine.core.interface import STEP_SECONDS
from radixserve.engine.types.data import TokenData
from radixserve.engine.types.params import SamplingParams
from radixserve.engine.types.settings import parse_settings
from radixserve.handler.cli.bench.metrics import measure
from radixserve.handler.cli.bench.replies import TimedReply, find_shortfall
from radixserve.handler.cli.bench.workloads import STANDARD_WORKLOADS, Request, Vocabulary


def drive(engine: Engine, requests: Sequence[Request], clients: int) -> list[TimedReply]:
    """Keep `clients` requests in the engine, as that many HTTP clients would."""
    unsent = iter(requests)
    live: dict[str, tuple[Request, TimedReply]] = {}
    replies: list[TimedReply] = []
    while len(replies) < len(requests):
        for request in islice(unsent, clients - len(live)):
            assert isinstance(request.prompt, list)
            request_id = uuid.uuid4().hex
            live[request_id] = request, TimedReply(sent_at=time.perf_counter())
            params = SamplingParams(max_tokens=request.max_tokens, temperature=0, ignore_eos=True)
            engine.add(engine.prepare(request_id, [TokenData(request.prompt)], params))
        outputs = engine.step(STEP_SECONDS)
        now = time.perf_counter()
        for output in outputs:
            request, reply = live[output.request_id]
            if any(choice.token_ids for choice in output.choices):
                reply.chunk_times.append(now)
            if usage := output.usage:
                reply.prompt_tokens, reply.cached_tokens = usage.prompt_tokens, usage.cached_tokens
                reply.output_tokens = usage.completion_tokens
            if usage or output.error:
                reply.ended_at, reply.error = now, output.error or find_shortfall(request, reply)
                replies.append(live.pop(output.request_id)[1])
    return replies


def main(model: str, *settings: str) -> None:
    answers, sys.stdout = sys.stdout, sys.stderr  # whatever a library prints must not pass for an answer
    engine = Engine(parse_settings({"model": model, **dict(setting.split("=", 1) for setting in settings)}))
    print("ready", file=answers, flush=True)
    for line in sys.stdin:
        label, name, round_number = line.rsplit(maxsplit=2)
        workload = STANDARD_WORKLOADS[name]
        drive(engine, [workload.warm_up(Vocabulary())], clients=1)
        replies = drive(engine, workload.requests(Vocabulary()), workload.clients)
        run = measure(name, label, int(round_number), replies)
        print(msgspec.json.encode(run).decode(), file=answers, flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
