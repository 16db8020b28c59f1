"""An embedder, a reranker, a transcriber and a chat model in one TorchServe, through the real client."""

import io
import json
import re
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import openai
import pytest
import soundfile
import torch
import transformers
from typer.testing import CliRunner

from radixserve.engine import LLM, RequestError, SamplingParams
from radixserve.engine.audio.files import read_audio
from radixserve.handler.cli.app import app
from tests.handler.servers import free_ports, serving

EMBEDDER, RERANKER = "sentence-transformers/all-MiniLM-L6-v2", "cross-encoder/ms-marco-MiniLM-L6-v2"
WHISPER = "openai/whisper-tiny"
TEXTS = ["Bread rises because of yeast.", "Lisbon is the capital of Portugal. " * 9, "Hi"]
SPEECH = "The quick brown fox jumps over the lazy dog. Bread rises because yeast makes gas. "


@pytest.fixture(scope="module")
def client(real_model, tmp_path_factory):
    models = f"rerank={RERANKER}", f"chat={real_model}", f"listen={WHISPER}"
    options = f"--gateway={free_ports()}", "--set=kv_cache_tokens=8192"
    with (
        serving(f"embed={EMBEDDER}", tmp_path_factory.mktemp("retrieval"), *models, *options) as server,
        server.client() as client,
    ):
        yield client


def speak(text, rate=16_000):
    wav = subprocess.run(["espeak-ng", "--stdout", "-s", "140", text], capture_output=True, check=True).stdout
    return read_audio(wav, rate)


def encode(samples, rate=16_000, kind="WAV", subtype=None):
    soundfile.write(file := io.BytesIO(), samples, rate, subtype, format=kind)
    return file.getvalue()


@torch.no_grad()
def test_embeddings(client):
    vectors = [each.embedding for each in client.embeddings.create(model="embed", input=TEXTS).data]
    tokenizer, model = (
        each.from_pretrained(EMBEDDER) for each in (transformers.AutoTokenizer, transformers.AutoModel)
    )
    for text, vector in zip(TEXTS, vectors, strict=True):
        mean = model(**tokenizer(text, return_tensors="pt")).last_hidden_state[0].mean(0)
        np.testing.assert_allclose(vector, mean / mean.norm(), atol=1e-5)
        alone = client.embeddings.create(
            model="embed", input=tokenizer(text).input_ids, encoding_format="float"
        )
        assert alone.data[0].embedding == vector
    with pytest.raises(openai.BadRequestError, match=r"input\[1\].*256 tokens"):
        client.embeddings.create(model="embed", input=["a", "b " * 300])
    cut = client.embeddings.create(
        model="embed", input="b " * 300, dimensions=8, extra_body={"truncate_prompt_tokens": -1}
    )
    assert (cut.usage.prompt_tokens, len(cut.data[0].embedding)) == (256, 8)


@torch.no_grad()
def test_rerank_and_classify(client):
    body = {"model": "rerank", "query": "Why does bread rise?", "documents": TEXTS[::-1], "top_n": 2}
    results = client.post("/rerank", body=body, cast_to=object)["results"]
    pair = transformers.AutoTokenizer.from_pretrained(RERANKER)(body["query"], TEXTS[0], return_tensors="pt")
    score = transformers.AutoModelForSequenceClassification.from_pretrained(RERANKER)(**pair).logits.item()
    assert len(results) == 2
    assert results[0] == {
        "index": 2,
        "relevance_score": pytest.approx(score, abs=1e-4),
        "document": {"text": TEXTS[0]},
    }
    (item,) = client.post("/classify", body={"model": "rerank", "input": "Hi"}, cast_to=object)["data"]
    assert (item["label"], item["num_classes"]) == ("LABEL_0", 1)


def test_a_route_that_the_model_lacks_names_those_that_it_has(client):
    with pytest.raises(openai.BadRequestError, match="it serves /v1/rerank, /v1/classify"):
        client.completions.create(model="rerank", prompt="Hi")
    with pytest.raises(openai.BadRequestError, match="it serves /v1/completions"):
        client.embeddings.create(model="chat", input="Hi")


def test_bench_times_embeddings(client, tmp_path):
    options = "--model=embed", "--workload=embeddings", "--rounds=1", f"--json={tmp_path / 'out.json'}"
    options += (f"--api-key={client.api_key}",)
    assert CliRunner().invoke(app, ["bench", str(client.base_url), *options]).exit_code == 0
    (run,) = json.loads((tmp_path / "out.json").read_text())["runs"]
    assert run["tokens_per_second"] == pytest.approx(32 * (476 + 8 * 2) / run["seconds"])


@pytest.mark.slow
def test_a_chat_stream_flows_while_ten_thousand_texts_are_embedded(client):
    def embed(start):
        texts = [str(number) for number in range(start, start + 2000)]
        return len(client.embeddings.create(model="embed", input=texts).data)

    endless = {"max_tokens": 4000, "stream": True, "extra_body": {"ignore_eos": True}}
    with (
        client.chat.completions.create(
            model="chat", messages=[{"role": "user", "content": "Hi"}], **endless
        ) as stream,
        ThreadPoolExecutor(1) as thread,
    ):
        batches = [thread.submit(embed, start) for start in range(0, 10_000, 2000)]
        done_at_each_chunk = set()
        while not batches[-1].done():
            next(stream)
            done_at_each_chunk.add(sum(each.done() for each in batches))
    assert done_at_each_chunk >= set(range(5))
    assert sum(each.result() for each in batches) == 10_000


def test_beams(client, real_model):
    reply = client.completions.create(
        model="chat",
        prompt="Bread rises",
        max_tokens=12,
        n=2,
        best_of=4,
        extra_body={"use_beam_search": True},
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(real_model)
    model, prompt = (
        transformers.AutoModelForCausalLM.from_pretrained(real_model, dtype="float32"),
        tokenizer("Bread rises", return_tensors="pt"),
    )
    rows = model.generate(**prompt, max_new_tokens=12, num_beams=4, num_return_sequences=2, do_sample=False)
    assert [f"Bread rises{each.text}" for each in reply.choices] == tokenizer.batch_decode(rows)


def test_the_retrieval_example_in_the_docs(client, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", str(client.base_url))
    monkeypatch.setenv("OPENAI_API_KEY", client.api_key)
    page, names = Path(__file__).parents[2] / "docs/embeddings.md", {}
    exec(re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)[-1], names)
    names["client"].close()
    assert "yeast" in names["passage"]
    assert "yeast" in names["reply"].choices[0].message.content.lower()


def test_recordings_in_every_format(client):
    stereo = np.stack([speak(SPEECH, 44_100)] * 2, 1)
    for kind, response_format, pattern in (
        ("MP3", "text", r"The quick brown fox"),
        ("OGG", "srt", r"1\n00:00:00,000 --> 00:00:0\d,\d{3}\nThe quick"),
        ("FLAC", "vtt", r"WEBVTT\n\n1\n00:00:00\.000 --> "),
    ):
        file = encode(stereo, 44_100, kind)
        assert re.match(
            pattern,
            client.audio.transcriptions.create(model="listen", file=file, response_format=response_format),
        )
    assert "fox" in client.audio.translations.create(model="listen", file=file).text
    for options, field in (
        ({"file": b"no audio"}, "file"),
        ({"file": encode(speak(SPEECH) * 1e30, subtype="FLOAT")}, "far outside"),
        ({"extra_body": {"max_completion_tokens": 2}}, "max_completion_tokens"),
        ({"language": "xx"}, "language"),
        ({"timestamp_granularities": ["word"]}, "timestamp_gran"),
    ):
        with pytest.raises(openai.BadRequestError, match=field):
            client.audio.transcriptions.create(**{"model": "listen", "file": file} | options)


@pytest.mark.slow
def test_a_long_recording_gives_the_segments_of_transformers(client):
    samples = speak(
        SPEECH + " ".join(f"Room number {number} has a window and a door." for number in range(11))
    )
    reply = client.audio.transcriptions.create(
        model="listen", file=encode(samples, subtype="FLOAT"), response_format="verbose_json"
    )
    options = {"sampling_rate": 16_000, "truncation": False, "padding": "longest", "return_tensors": "pt"}
    inputs = transformers.WhisperFeatureExtractor.from_pretrained(WHISPER)(samples, **options)
    model = transformers.WhisperForConditionalGeneration.from_pretrained(WHISPER)
    (expected,) = model.generate(**inputs, return_timestamps=True, return_segments=True)["segments"]
    assert (reply.language, reply.duration > 30) == ("en", True)
    assert [[t for t in each.tokens if t < 50_257] for each in reply.segments] == [
        [t for t in each["tokens"].tolist() if t < 50_257] for each in expected
    ]
    assert [each.start for each in reply.segments] == pytest.approx(
        [float(each["start"]) for each in expected]
    )


@pytest.mark.parametrize("beams", [1, 3])
def test_whisper_gives_the_tokens_of_transformers(beams):
    samples, llm = speak(SPEECH), LLM(WHISPER, kv_cache_tokens=4096)
    params = SamplingParams(temperature=0, use_beam_search=beams > 1, best_of=beams)
    (segment,) = llm.transcribe(encode(samples, subtype="FLOAT"), params).segments
    inputs = transformers.WhisperFeatureExtractor.from_pretrained(WHISPER)(
        samples, sampling_rate=16_000, return_tensors="pt"
    )
    model = transformers.WhisperForConditionalGeneration.from_pretrained(WHISPER)
    assert segment.token_ids == model.generate(**inputs, num_beams=beams)[0].tolist()
    with pytest.raises(RequestError, match="longer than the limit"):
        llm.transcribe(encode(np.zeros(1801 * 100), 100))
