"""Look at a server's replicas, and take one away."""

from contextlib import contextmanager, suppress

import psutil

LONG_REPLY = {"max_tokens": 600, "temperature": 1, "seed": 3}


def replicas(server):
    return {replica["name"]: replica for replica in server.stats()["replicas"]}


def complete(client, prompt, **fields):
    return client.completions.create(model="any", prompt=prompt, extra_body={"ignore_eos": True}, **fields)


@contextmanager
def frozen_decoders(pids):
    """So that a stream can't end while the test looks for its replica."""
    processes = [psutil.Process(pid) for pid in pids]
    for process in processes:
        process.suspend()
    try:
        yield
    finally:
        for process in processes:
            with suppress(psutil.NoSuchProcess):
                process.resume()


def stream_through_loss(server, prompt, kill, fields=LONG_REPLY):
    """The text of a stream whose replica is given to `kill` after the first chunk, and that replica."""
    decoders = [each for name, each in replicas(server).items() if name.startswith("decode")]
    with server.client() as client:
        stream = complete(client, prompt, stream=True, **fields)
        text = next(stream).choices[0].text
        with frozen_decoders(each["pid"] for each in decoders):
            (victim,) = [each for each in replicas(server).values() if each["running"]]
            kill(victim)
        return text + "".join(chunk.choices[0].text for chunk in stream), victim
