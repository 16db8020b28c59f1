"""How many of a folder's JSON schemas and GBNF grammars are accepted, and whether they are enforced rightly.

    python benchmarks/grammars.py FOLDER [--sample 500]

Each `*.json` is compiled as a request's would be. Random walks through its masks then give replies, which
`jsonschema` validates. Each `*.gbnf` is given random sentences of its own, token by token.
"""

import argparse
import json
import random
import statistics
import time
from collections import Counter
from pathlib import Path

from grammar_checks import Vocabulary, random_sentences, violation
from huggingface_hub import snapshot_download
from measuring import SMALL_MODEL, print_table
from transformers import AutoConfig

from radixserve.engine import Grammar, RequestError
from radixserve.engine.sampling.grammar import GrammarCompiler
from radixserve.engine.text.tokenizer import Tokenizer


class Checker:
    def __init__(self, model: str, num_tries: int, seed: int) -> None:
        folder = Path(snapshot_download(model, allow_patterns=["*.json", "*.txt"]))
        tokenizer = Tokenizer(folder, AutoConfig.from_pretrained(folder).vocab_size)
        self.vocabulary = Vocabulary(tokenizer)
        self.compiler = GrammarCompiler(tokenizer, [self.vocabulary.eos_token_id])
        self.counts: Counter[str] = Counter()
        self.compile_seconds: list[float] = []
        self._num_tries = num_tries
        self._seed = seed

    def check(self, path: Path) -> None:
        text, rng = path.read_text(encoding="utf-8"), random.Random(f"{self._seed} {path.name}")
        kind = "json_schema" if path.suffix == ".json" else "grammar"
        self.counts["files"] += 1
        started = time.perf_counter()
        try:
            # Written out again, as the server would: the limit on its length doesn't count indentation.
            definition = self.compiler.define(
                Grammar(kind, text if kind == "grammar" else json.loads(text)), ""
            )
            matcher = self.compiler.compile(definition)
        except RequestError as error:
            return self._note("refused", path, error.message)
        self.compile_seconds.append(time.perf_counter() - started)
        self.counts["accepted"] += 1
        if definition.warnings:
            return self._note("accepted with warnings", path, "; ".join(definition.warnings))
        if kind == "grammar":
            for sentence in random_sentences(text, self._num_tries, rng):
                self.counts["sentences"] += 1
                if not self.vocabulary.accepts(matcher.copy(), sentence):
                    self._note("sentences refused", path, repr(sentence))
            return None
        for _ in range(self._num_tries):
            walker = matcher.copy()
            reply = self.vocabulary.random_reply(walker, rng)
            if walker.error:
                return self._note("walks that failed", path, walker.error)
            self.counts["walks cut short" if reply is None else "replies"] += 1
            try:
                if reply is not None and (problem := violation(json.loads(text), reply)):
                    self._note("invalid replies", path, problem)
            except Exception as error:
                self._note("replies that jsonschema can't check", path, repr(error))
        return None

    def _note(self, outcome: str, path: Path, detail: str) -> None:
        self.counts[outcome] += 1
        print(f"{outcome}: {path.name}: {detail[:300]!r}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--sample", type=int, help="take this many of the files, at random")
    parser.add_argument("--tries", type=int, default=5, help="walks or sentences for each file")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--model", default=SMALL_MODEL, help="whose tokenizer to use")
    arguments = parser.parse_args()
    paths = sorted(path for path in arguments.folder.rglob("*") if path.suffix in (".json", ".gbnf"))
    random.Random(arguments.seed).shuffle(paths)
    checker = Checker(arguments.model, arguments.tries, arguments.seed)
    for path in paths[: arguments.sample]:
        checker.check(path)
    seconds = checker.compile_seconds or [0]
    rows = [*checker.counts.items(), ("median seconds to compile", f"{statistics.median(seconds):.2f}")]
    print_table(
        arguments.folder.name, ["What", "Count"], [*rows, ("most seconds to compile", f"{max(seconds):.2f}")]
    )


if __name__ == "__main__":
    main()
