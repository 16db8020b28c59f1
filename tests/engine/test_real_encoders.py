"""Published encoders and encoder-decoders against their own libraries. Run by `make test-slow`."""

import numpy as np
import pytest
import transformers

from radixserve.engine import LLM, SamplingParams
from tests.handler.servers import serving

pytestmark = pytest.mark.slow

ARTICLE = (
    "The city council voted on Tuesday to rebuild the old harbour bridge, closed since a barge "
    "struck it in March. The work will take two years and cost 40 million euros. Ferries will run every ten "
    "minutes until it is done, and shops on both banks will pay no rent to the city in that time."
)
TEXTS = [ARTICLE, "Hi", "  Où est le pont ? 橋はどこですか ", "query: how long will the work take?"]


@pytest.mark.parametrize(
    "name",
    [
        "sentence-transformers/all-MiniLM-L6-v2",
        "sentence-transformers/all-mpnet-base-v2",
        "intfloat/e5-small-v2",
    ],
)
def test_embeddings_are_those_of_sentence_transformers(name, tmp_path):
    from sentence_transformers import SentenceTransformer

    with serving(name, tmp_path) as server, server.client() as client:
        found = [each.embedding for each in client.embeddings.create(model="any", input=TEXTS).data]
    np.testing.assert_allclose(found, SentenceTransformer(name, device="cpu").encode(TEXTS), atol=5e-5)


def test_scores_are_those_of_sentence_transformers(tmp_path):
    from sentence_transformers import CrossEncoder

    name, body = "cross-encoder/ms-marco-MiniLM-L6-v2", {"query": "What will it cost?", "documents": TEXTS}
    with serving(name, tmp_path) as server, server.client() as client:
        results = client.post("/rerank", body=body, cast_to=object)["results"]
    expected = CrossEncoder(name, device="cpu").predict([(body["query"], each) for each in TEXTS])
    assert {each["index"]: each["relevance_score"] for each in results} == pytest.approx(
        dict(enumerate(expected)), abs=1e-3
    )


@pytest.mark.parametrize("name", ["google/flan-t5-small", "facebook/bart-large-cnn"])
def test_summaries_are_those_of_transformers(name, tmp_path):
    prompt, tokenizer = f"summarize: {ARTICLE}", transformers.AutoTokenizer.from_pretrained(name)
    model, llm = transformers.AutoModelForSeq2SeqLM.from_pretrained(name), LLM(name, kv_cache_tokens=4096)
    with serving(name, tmp_path, "--set=kv_cache_tokens=4096") as server, server.client() as client:
        for beams in (1, 4):
            expected = model.generate(
                **tokenizer(prompt, return_tensors="pt"), max_new_tokens=70, num_beams=beams
            )
            fields = {"temperature": 0, "max_tokens": 70, "use_beam_search": beams > 1, "best_of": beams}
            assert (
                llm.generate(prompt, SamplingParams(**fields))[0].choices[0].token_ids
                == expected[0, 1:].tolist()
            )
            reply = client.post("/completions", body={"prompt": prompt, **fields}, cast_to=object)
            assert reply["choices"][0]["text"] == tokenizer.decode(expected[0], skip_special_tokens=True)
