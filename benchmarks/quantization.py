"""What each weight and KV format costs in accuracy, against float32 weights and KV.

The text is Python's language reference, which ships with the interpreter.
"""

import argparse
from pydoc_data.topics import topics

import torch
from measuring import SMALL_MODEL, print_table, start_engine
from torch import Tensor

from radixserve.engine.core.engine import Engine
from radixserve.engine.scheduler.scheduler import Scheduler
from radixserve.engine.scheduler.sequence import Sequence

FORMATS = [
    ("float32", "none", "float16"),
    ("int16", "none", "float16"),
    ("bfloat16", "none", "float16"),
    ("float32", "none", "bfloat16"),
    ("float32", "none", "int8"),
    ("float32", "int8", "float16"),
    ("float32", "int4", "float16"),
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMALL_MODEL)
    parser.add_argument("--passages", type=int, default=len(TOPICS))
    options = parser.parse_args()

    # Widening the checkpoint's weights to float32 is exact, so this is the float32 model.
    engine = start_engine(options.model, dtype="float32", kv_dtype="float32", kv_cache_tokens=PASSAGE_TOKENS)
    texts = [" ".join(topics[name].split()) for name in TOPICS[: options.passages]]
    passages = [engine.tokenizer.encode(text)[:PASSAGE_TOKENS] for text in texts]
    references = [log_probabilities(engine, passage) for passage in passages]
    num_tokens, rows = sum(map(len, passages)), []
    for dtype, quantization, kv_dtype in FORMATS:
        settings = {"quantization": quantization, "kv_dtype": kv_dtype, "kv_cache_tokens": PASSAGE_TOKENS}
        engine = start_engine(options.model, dtype=dtype, **settings)
        divergence = agreements = 0.0
        for passage, reference in zip(passages, references, strict=True):
            measured = log_probabilities(engine, passage)
            divergence += float(torch.kl_div(measured, reference, log_target=True).sum())
            agreements += float((measured.argmax(1) == reference.argmax(1)).sum())
        rows.append(
            [
                dtype,
                quantization,
                kv_dtype,
                f"{divergence / num_tokens:.2g}",
                f"{agreements / num_tokens:.1%}",
            ]
        )
    header = ["`dtype`", "`quantization`", "`kv_dtype`", "KL divergence (nats per token)", "Top-1 agreement"]
    print_table(f"{options.model}, {num_tokens} tokens", header, rows)


if __name__ == "__main__":
    main()
