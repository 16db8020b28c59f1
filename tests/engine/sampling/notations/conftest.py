import json
from importlib import import_module
from pathlib import Path

import pytest

from radixserve.engine.sampling.grammar import Definition, GrammarCompiler
from radixserve.engine.sampling.notations.translate import translate
from radixserve.engine.text.tokenizer import Tokenizer


@pytest.fixture(scope="package")
def checks():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(Path(__file__).parents[4] / "benchmarks")
        return import_module("grammar_checks")


@pytest.fixture(scope="package")
def tokenizer(tiny_model):
    folder = Path(tiny_model)
    return Tokenizer(folder, json.loads((folder / "config.json").read_text())["vocab_size"])


@pytest.fixture(scope="package")
def vocabulary(checks, tokenizer):
    return checks.Vocabulary(tokenizer)


@pytest.fixture(scope="package")
def compiled(tokenizer, vocabulary):
    """A grammar's matcher and warnings. It is translated in this process, which is much quicker."""
    compiler = GrammarCompiler(tokenizer, [vocabulary.eos_token_id])

    def compile_grammar(grammar):
        text, warnings = translate(compiler._source(grammar))
        return compiler.compile(Definition(text, tuple(warnings))), warnings

    return compile_grammar
