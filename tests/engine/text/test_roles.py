import pytest

from radixserve.engine import LLM, RequestError, SamplingParams

ONE_TOKEN = SamplingParams(max_tokens=1)
PICKY_TEMPLATE = (
    "{% for each in messages if each.role in ('user', 'ipython') %}{{ each.content }}{% endfor %}"
)


@pytest.fixture(scope="module")
def llm(tiny_model):
    return LLM(tiny_model, device="cpu", kv_cache_tokens=2048)


def chat(llm, *rows):
    return llm.chat(
        [[{"role": role, "content": content}] for role, content in rows], ONE_TOKEN, progress=False
    )


@pytest.mark.parametrize("role", ["usr", "User", "asistant", "sytem ", "", None])
def test_a_mistyped_role_is_refused(llm, role):
    with pytest.raises(RequestError, match=r"messages\[0\].role: .*row 1 of 2"):
        chat(llm, ("user", "a"), (role, "a"))


def test_another_role_passes_if_the_template_prints_it_or_names_it(llm, monkeypatch):
    assert len(chat(llm, ("narrator", "a"), ("user2", "a"))) == 2
    monkeypatch.setattr(llm._engine.tokenizer.pretrained, "chat_template", PICKY_TEMPLATE)
    assert chat(llm, ("ipython", "a"))
    with pytest.raises(RequestError, match="doesn't know 'human'"):
        chat(llm, ("human", "a"))


def test_the_row_that_is_too_long_is_named(llm):
    texts = ["a"] * 4 + ["~" * 3000] + ["a"] * 4
    with pytest.raises(RequestError, match=r"maximum context length .*row 4 of 9"):
        chat(llm, *(("user", text) for text in texts))
    with pytest.raises(RequestError, match="row 4 of 9"):
        llm.generate(texts, ONE_TOKEN)
