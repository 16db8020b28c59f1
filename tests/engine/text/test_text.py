import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from radixserve.engine import RequestError, StartupError
from radixserve.engine.text.reasoning import ReasoningParser
from radixserve.engine.text.stop_strings import StopStrings
from radixserve.engine.text.text_stream import TextStream
from radixserve.engine.text.tokenizer import Tokenizer
from radixserve.engine.types.data import TextData
from tests.tiny_models import VOCAB_SIZE, byte_level_tokenizer, sentencepiece_tokenizer

HELLO = [{"role": "user", "content": "hello"}]


@pytest.fixture(scope="module", params=[byte_level_tokenizer, sentencepiece_tokenizer])
def tokenizer(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("tokenizer")
    request.param().save_pretrained(folder)
    return Tokenizer(folder, VOCAB_SIZE)


@settings(deadline=None)
@given(text=st.text("the fox é你🙂\n", max_size=20))
def test_streamed_text_equals_the_tokenizers_own(tokenizer, text):
    prompt, reply = tokenizer.encode("a", False), tokenizer.encode(text, False)
    stream = TextStream()
    chunks = [stream.push(tokenizer.token_bytes(token_id)) for token_id in reply]
    assert "a" + "".join(chunks) + stream.flush() == tokenizer.decode(prompt + reply)
    assert not any("\ufffd" in chunk for chunk in chunks)


@settings(deadline=None)
@given(
    text=st.text("abé", max_size=12),
    stops=st.lists(st.text("abé", min_size=1, max_size=3), max_size=3),
    size=st.integers(1, 5),
)
def test_a_stream_ends_where_the_first_stop_is_complete(text, stops, size):
    expected = text
    for end in range(len(text), 0, -1):
        if found := [stop for stop in stops if text[:end].endswith(stop)]:
            expected = text[: end - max(map(len, found))]
    stream, data, sent = TextStream(StopStrings(stops)), text.encode(), ""
    for start in range(0, len(data), size):
        if not stream.stopped:
            sent += stream.push(data[start : start + size])
    assert sent + stream.flush() == expected


@settings(deadline=None, max_examples=300)
@given(
    text=st.lists(st.sampled_from(["<t>", "</t>", "<", "t", "a", "\n"]), max_size=8).map("".join),
    stops=st.lists(st.text("<ta\n", min_size=1, max_size=2), min_size=1, max_size=2),
    opening=st.sampled_from(["<t>", ""]),
    size=st.integers(1, 5),
)
def test_stops_cut_the_answer_and_never_the_reasoning(text, stops, opening, size):
    def read(text, stops, tags):
        stream, sent = TextStream(StopStrings(stops, reasoning_tags=tags)), ""
        for start in range(0, len(text), size):
            if not stream.stopped:
                sent += stream.push(text[start : start + size].encode())
        return sent + stream.flush()

    tags, text = (opening, "</t>"), text.lstrip() + "a"
    reasoning, answer = ReasoningParser(*tags).feed(text, is_last=True)
    parts = ReasoningParser(*tags).feed(read(text, stops, tags), is_last=True)
    assert parts == (reasoning, read(answer, stops, None))


def test_a_prompt_that_ends_inside_a_character_is_not_replayed():
    data = "ab🙂".encode()
    assert TextStream(prompt_tail=data[:-2]).push(data[-2:] + b"c") == "🙂c"
    assert TextStream(prompt_tail=data[:-2]).flush() == ""


def test_there_is_exactly_one_bos(tokenizer):
    assert tokenizer.encode_data(tokenizer.render_chat(HELLO)).count(1) == 1
    assert tokenizer.encode_data([TextData("a"), TextData("b")]).count(1) == 1


def test_ids_past_the_tokenizer_but_inside_the_model_have_no_text(tokenizer):
    assert tokenizer.token_bytes(VOCAB_SIZE - 1) == b""


def test_bad_text_and_bad_template_arguments_name_their_field(tokenizer):
    with pytest.raises(RequestError, match="prompt: has a lone surrogate"):
        tokenizer.encode("\ud800")
    with pytest.raises(RequestError, match="chat_template_kwargs: can't set chat_template"):
        tokenizer.render_chat(HELLO, template_kwargs={"chat_template": "{{ 1 }}"})


def test_the_template_setting_is_a_template_or_a_file(tiny_model, tmp_path):
    template = "{{ greeting }} {{ messages[0].content }}"
    (tmp_path / "chat.jinja").write_text(template, encoding="utf-8-sig")
    for setting in (template, str(tmp_path / "chat.jinja")):
        tokenizer = Tokenizer(tiny_model, VOCAB_SIZE, setting)
        assert tokenizer.render_chat(HELLO, template_kwargs={"greeting": "oh"})[0].text == "oh hello"
    for setting in ("{% if %}", str(tmp_path / "missing.jinja")):
        with pytest.raises(StartupError, match="chat_template"):
            Tokenizer(tiny_model, VOCAB_SIZE, setting)
