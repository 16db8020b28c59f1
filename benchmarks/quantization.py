"""What each weight and KV format costs in accuracy, against float32 weights and KV.

The text is Python's language reference, which ships with the interpreter.
"""

import argparse
import io
import json
from collections.abc import Callable
from functools import partial
from itertools import product
from pydoc_data.topics import topics
from urllib.request import urlopen

import numpy as np
import torch
from compare import BUILD
from comparison.contenders import start_peer
from comparison.rows import PEERS, ROWS, Row
from comparison.workspace import Workspace
from measuring import SMALL_MODEL, print_table, start_engine
from torch import Tensor

from radixserve.engine.core.engine import Engine
from radixserve.engine.scheduler.scheduler import Scheduler
from radixserve.engine.scheduler.sequence import Sequence

FORMATS = [
    *({"dtype": each} for each in ("float32", "int16", "bfloat16")),
    *({"kv_dtype": each} for each in ("bfloat16", "int8")),
    {"quantization": "int8", "dtype": "int8"},
    *({"quantization": each} for each in ("int8", "int4", "int4_k")),
]
TOPICS = ["execmodel", "objects", "import", "function", "class", "exceptions", "assignment", "comparisons"]
PASSAGE_TOKENS = 512


def log_probabilities(engine: Engine, token_ids: list[int]) -> Tensor:
    """Of every next token, at every position."""
    forward = engine.runner.forward
    scheduler: Scheduler[Sequence] = Scheduler(forward.kv_store.new_cache(), len(token_ids), num_slots=1)
    scheduler.add(Sequence(token_ids, len(token_ids) + 1))
    hidden = forward.run(scheduler.schedule(), range(len(token_ids)))
    return forward.model.logits(hidden).log_softmax(1).cpu()


def ask_peer(url: str, token_ids: list[int]) -> Tensor:
    with urlopen(f"{url}/score", json.dumps(token_ids).encode()) as reply:
        return torch.from_numpy(np.load(io.BytesIO(reply.read()))).log_softmax(1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMALL_MODEL)
    parser.add_argument("--passages", type=int, default=len(TOPICS))
    parser.add_argument("--peers", action="store_true", help="also the servers that compare.py runs")
    parser.add_argument(
        "--files", action="store_true", help="only int4_k, and GGUF files here and in llama.cpp"
    )
    options = parser.parse_args()

    # Widening the checkpoint's weights to float32 is exact, so this is the float32 model.
    engine = start_engine(options.model, dtype="float32", kv_dtype="float32", kv_cache_tokens=PASSAGE_TOKENS)
    texts = [" ".join(topics[name].split()) for name in TOPICS[: options.passages]]
    passages = [engine.tokenizer.encode(text)[:PASSAGE_TOKENS] for text in texts]
    references = [log_probabilities(engine, passage) for passage in passages]
    num_tokens, rows = sum(map(len, passages)), []

    def measure(name: str, score: Callable[[list[int]], Tensor], num_bytes: int) -> None:
        divergences, agreements = [], 0.0
        for passage, reference in zip(passages, references, strict=True):
            measured = score(passage)
            divergences.append(torch.kl_div(measured, reference, log_target=True).sum(1))
            agreements += float((measured.argmax(1) == reference.argmax(1)).sum())
        means = (torch.cat([each[first:] for each in divergences]).mean() for first in (0, 1))
        figures = [f"{mean:.2g}" for mean in means]
        rows.append([name, *figures, f"{agreements / num_tokens:.1%}", f"{num_bytes / 1e6:,.0f}"])

    def measure_ours(name: str, model: str, **settings: str) -> None:
        engine = start_engine(model, **{"dtype": "float32", "kv_cache_tokens": PASSAGE_TOKENS} | settings)
        measure(name, partial(log_probabilities, engine), engine.stats()["weight_bytes"])

    def measure_peer(peer: str, row: Row) -> None:
        size = workspace.gguf(row.gguf_format).stat().st_size
        with start_peer(workspace, peer, row) as contender, contender.processes.running():
            measure(f"{PEERS[peer]}, {row.gguf_format}", partial(ask_peer, contender.server.url), size)

    del engine
    workspace = Workspace(
        options.model, BUILD / "peers", BUILD / "transformers", BUILD / "gguf", BUILD / "logs"
    )
    for settings in FORMATS[-1:] if options.files else FORMATS:
        measure_ours(
            ", ".join(f"`{key}={value}`" for key, value in settings.items()), options.model, **settings
        )
    for peer, row in product(PEERS if options.peers else (), (ROWS["16bit-single"], ROWS["8bit-single"])):
        measure_peer(peer, row)
    for row in (ROWS["q8_0-single"], ROWS["q4_k_m-single"]) if options.files else ():
        measure_ours(f"radixserve, {row.gguf_format}", str(workspace.gguf(row.gguf_format)))
        measure_peer("llama", row)
    header = ["", "KL divergence (nats per token)", "After the first token", "Top-1 agreement", "Weights, MB"]
    print_table(f"{options.model}, {num_tokens} tokens", header, rows)


if __name__ == "__main__":
    main()
