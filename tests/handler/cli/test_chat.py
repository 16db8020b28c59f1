import re
import subprocess

from radixserve.handler.cli.chat import TerminalChat
from tests.handler.servers import BIN, free_ports


def chat(base_url, key, typed=""):
    command = [BIN / "radixserve", "chat", base_url, f"--api-key={key}", "--temperature=0", "--max-tokens=20"]
    return subprocess.run(command, input=typed, capture_output=True, text=True, timeout=120)


def test_a_chat_remembers_its_turns_and_survives_a_refusal(server):
    question = "What is the capital of Italy?\n"
    result = chat(server.base_url, server.key, f"{question}{'word ' * 9000}\nAnd Spain?\n/clear\n{question}")
    assert result.returncode == 0
    assert "Rome" in result.stdout
    assert "error: the server answered 400: messages: has" in result.stdout
    figures = re.findall(r"tokens/s; (\d+) of (\d+) prompt tokens cached", result.stdout)
    (_, first_length), (second_cached, _), (_, third_length) = [tuple(map(int, pair)) for pair in figures]
    assert second_cached > first_length == third_length


def test_a_wrong_key_or_address_gets_one_line(server):
    assert re.fullmatch(
        r"radixserve: the server answered 400: Token.*\n", chat(server.base_url, "wrong").stderr
    )
    assert re.fullmatch(
        r"radixserve: can't talk to .*refused\n", chat(f"http://127.0.0.1:{free_ports()}", "").stderr
    )


def test_a_models_text_cannot_drive_the_terminal(capsys):
    TerminalChat(None, None, {})._show("[bold]a\x1b[2J\x9b\r\n\tb")
    assert capsys.readouterr().out.expandtabs() == "[bold]a[2J\n\tb".expandtabs()
