import pytest

from radixserve.handler.cli.bench.errors import BenchError
from radixserve.handler.cli.bench.prompts import read_prompts
from radixserve.handler.cli.bench.workloads import Request

CHAT = [{"role": "user", "content": "Hi"}]
LINES = [
    '{"prompt": "Caf\xe9\u2028au lait", "max_tokens": 4, "id": 1}',
    "",
    '  {"prompt": [1, 2], "max_tokens": "5"}',
    '{"messages": [{"role": "user", "content": "Hi"}], "max_completion_tokens": 6}',
    " \t",
    '"bare"',
    '[{"role": "user", "content": "Hi"}]',
]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_every_form_of_line_however_it_was_saved(tmp_path, encoding, newline):
    path = tmp_path / "prompts.jsonl"
    path.write_bytes(newline.join(LINES).encode(encoding))
    requests, unused_keys = read_prompts(path, max_tokens=9, ignore_eos=False)
    assert requests == [
        Request(4, "Caf\xe9\u2028au lait"),
        Request(5, [1, 2], min_prompt_tokens=2),
        Request(6, messages=CHAT),
        Request(9, "bare"),
        Request(9, messages=CHAT),
    ]
    assert unused_keys == ["id"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        (b"Hello", "one JSON value"),
        (b'{"prompt": "a"},', "one JSON value"),
        (b'"\\ud800"', "one JSON value"),
        pytest.param(b"[" * 100_000, "one JSON value", id="deep"),
        (b'{"text": "a"}', 'needs a "prompt"'),
        (b'{"prompt": ""}', "not empty"),
        (b'{"prompt": "a", "messages": []}', "not both"),
        (b"[1, -2]", r"prompt\[1\]"),
        (b'["1", "2"]', r"prompt\[0\]"),
        (b'[{"prompt": "a"}]', "a line of its own"),
        (b"7", "got `int`"),
        (b'{"prompt": "a", "max_tokens": 0}', "max_tokens"),
        (b'[{"role": "user"}]', "message 1 needs"),
        (b'"caf\xe9"', "save the file as UTF-8"),
    ],
)
def test_a_bad_line_is_named(tmp_path, line, message):
    path = tmp_path / "prompts.jsonl"
    path.write_bytes(b'"good"\n\n' + line)
    with pytest.raises(BenchError, match=f"line 3: .*{message}"):
        read_prompts(path, 9, False)


def test_an_empty_file(tmp_path):
    path = tmp_path / "prompts.jsonl"
    path.write_text("\n")
    with pytest.raises(BenchError, match="has no prompts"):
        read_prompts(path, 9, False)
