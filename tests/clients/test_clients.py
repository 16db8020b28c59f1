"""Agents and frameworks, as installed, against the real TorchServe. `make test-clients` runs these."""

import json
import os
import re
import subprocess
from urllib.parse import urlsplit

import pytest
from transformers import AutoTokenizer

from tests.clients.prompter import prompting
from tests.handler.api.agents import call_text
from tests.handler.servers import ROOT, serving, wait_for
from tests.tiny_models import save_tiny_model

pytestmark = pytest.mark.clients

INSTALLED = ROOT / ".venv-clients"
RESULT, ANSWER = "marmalade skies", "The sky is orange."
QUIET = {
    "OPENAI_AGENTS_DISABLE_TRACING": "1",
    "LANGSMITH_TRACING": "false",
    "LITELLM_LOCAL_MODEL_COST_MAP": "True",
    "LITELLM_LOCAL_ANTHROPIC_BETA_HEADERS": "True",
    "CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC": "1",
    "DISABLE_AUTOUPDATER": "1",
    "DISABLE_TELEMETRY": "1",
    "DO_NOT_TRACK": "1",
}
CODEX_CONFIG = """
model = "local"
model_provider = "radixserve"
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false
features.plugins = false

[model_providers.radixserve]
name = "radixserve"
base_url = "{base_url}"
env_key = "OPENAI_API_KEY"
"""


@pytest.fixture(scope="module")
def tokenizer(real_model):
    return AutoTokenizer.from_pretrained(real_model)


@pytest.fixture(scope="module")
def server(tokenizer, tmp_path_factory):
    """Coding agents' prompts don't fit SmolLM2's context, so this has its tokenizer and random weights."""
    folder = tmp_path_factory.mktemp("clients")
    sizes = {"vocab_size": len(tokenizer), "max_position_embeddings": 65536}
    model = save_tiny_model(folder / "local", tokenizer=tokenizer, **sizes)
    with serving(model, folder, "--set", "kv_cache_tokens=131072") as running:
        yield running


@pytest.fixture
def run_loop(server, tokenizer, tmp_path):
    """Has the model make `call`, and answer once it has seen the result. The client must print that."""

    def run(command, call, route, refusals=0):
        def script(fields):
            return ANSWER if RESULT in json.dumps(fields) else call

        def logged():
            pattern = r"request status=200 .* prompt_tokens=(\d+) cached_tokens=(\d+) completion_tokens=(\d+)"
            return [[*map(int, counts)] for counts in re.findall(pattern, server.log.read_text()[start:])]

        start = len(server.log.read_text())
        with prompting(server, tokenizer, script) as (front, relay):
            (tmp_path / ".codex").mkdir()
            (tmp_path / ".codex/config.toml").write_text(CODEX_CONFIG.format(base_url=front.base_url))
            env = {
                **QUIET,
                "PATH": os.environ["PATH"],
                "HOME": str(tmp_path),
                "HTTPS_PROXY": f"http://{urlsplit(front.base_url).netloc}",
                "NO_PROXY": "127.0.0.1",
                "OPENAI_BASE_URL": front.base_url,
                "OPENAI_API_KEY": front.key,
                "ANTHROPIC_BASE_URL": front.base_url.removesuffix("/v1"),
                "ANTHROPIC_API_KEY": front.key,
            }
            ended = subprocess.run(
                command, cwd=tmp_path, env=env, input="", capture_output=True, text=True, timeout=200
            )
        assert (ended.returncode, ANSWER in ended.stdout) == (0, True), ended.stdout + ended.stderr
        assert (relay.calls, relay.refused_hosts) == ([(route, 400)] * refusals + [(route, 200)] * 2, [])
        (prompt, _, reply), (_, cached, _) = wait_for(lambda: len(logged()) == 2 and logged())
        assert cached >= prompt + reply - 1

    return run


@pytest.mark.parametrize(
    ("program", "route"),
    [
        ("openai", "responses"),
        ("openai_agents", "responses"),
        ("openai_agents stream", "responses"),
        ("pydantic_ai openai:local", "responses"),
        ("pydantic_ai openai:local stream", "responses"),
        ("pydantic_ai anthropic:local stream", "messages"),
        ("anthropic", "messages"),
        ("litellm openai/local", "chat/completions"),
        ("litellm openai/responses/local", "responses"),
        ("litellm anthropic/local", "messages"),
        ("langchain openai:local", "chat/completions"),
        ("langchain openai:local responses stream", "responses"),
        ("langchain anthropic:local stream", "messages"),
    ],
)
def test_a_library_completes_a_loop_with_a_tool_call(run_loop, program, route):
    name, *arguments = program.split()
    command = [INSTALLED / "bin/python", ROOT / f"tests/clients/programs/with_{name}.py", *arguments]
    # Anthropic's tool runner first asks for a thread, and goes on without one.
    run_loop(command, call_text("get_weather", city="Paris"), route, refusals=name == "anthropic")


def test_codex_runs_a_command_and_finishes_its_turn(run_loop, tmp_path):
    (tmp_path / "sky.txt").write_text(RESULT)
    command = [INSTALLED / "node_modules/.bin/codex", "exec", "--skip-git-repo-check", "Describe sky.txt"]
    run_loop(command, call_text("exec_command", cmd="cat sky.txt"), "responses")


def test_claude_code_reads_a_file_and_finishes_its_turn(run_loop, tmp_path):
    (tmp_path / "sky.txt").write_text(RESULT)
    (program,) = INSTALLED.glob("node_modules/@anthropic-ai/claude-code-*/claude")
    command = [program, "--print", "Describe sky.txt"]
    run_loop(command, call_text("Read", file_path=str(tmp_path / "sky.txt")), "messages")
