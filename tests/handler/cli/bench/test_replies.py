import json

import pytest

from radixserve.handler.cli.bench.replies import excerpt, parse_reply
from radixserve.handler.cli.bench.workloads import Request

REQUEST = Request(4, [1, 2, 3], ignore_eos=True, min_prompt_tokens=3)
DONE = b"data: [DONE]\n\n"


def event(**fields):
    return f"data: {json.dumps(fields)}\r\n\r\n".encode()


def usage(prompt=3, completion=4):
    return event(choices=[], usage={"prompt_tokens": prompt, "completion_tokens": completion})


def test_only_chunks_with_text_are_timed_and_tokens_come_from_usage():
    text = event(choices=[{"delta": {"content": "ab"}}])
    reads = [
        event(choices=[{"delta": {"role": "assistant", "content": ""}}]),
        b": keep-alive\n\n" + text[:9],
        text[9:],
        event(choices=[{"delta": {"reasoning_content": "c"}}]) + event(choices=[{"text": "d"}]),
        event(choices=[{"text": "", "finish_reason": "length"}]),
        usage().strip(),
    ]
    reply = parse_reply(REQUEST, 0, list(enumerate(reads, start=1)))
    assert reply.error is None
    assert (reply.chunk_times, reply.ended_at, reply.output_tokens, reply.cached_tokens) == (
        [3, 4],
        6,
        4,
        None,
    )


@pytest.mark.parametrize(
    ("stream", "message"),
    [
        (b"", "it is empty"),
        (b'{"error": "down"}', 'not an event stream: {"error": "down"}'),
        (usage(), "broke off"),
        (DONE, "no usage"),
        (usage(completion=3) + DONE, "3 of 4 tokens"),
        (usage(completion=5) + DONE, "more than max_tokens"),
        (usage(prompt=2) + DONE, "2 of the prompt's 3"),
        (event(error={"message": "oom"}) + usage() + DONE, "oom"),
        (event(choices=[{"finish_reason": "abort"}]) + usage() + DONE, "ended with 'abort'"),
        (b"data: {\n\n" + usage() + DONE, "unreadable event"),
    ],
)
def test_streams_that_do_not_count(stream, message):
    assert message in parse_reply(REQUEST, 0, [(1, stream)]).error


def test_a_reply_may_stop_early_without_ignore_eos():
    reply = parse_reply(Request(9, "Hi"), 0, [(1, usage() + DONE)])
    assert (reply.error, reply.output_tokens) == (None, 4)


def test_a_servers_words_cannot_drive_the_terminal():
    assert excerpt(b"a\x1b[2J\nb") == "a?[2J b"
