import base64
import json
import threading

import pytest
from PIL import Image

from radixserve.engine import LLM, RequestError, SamplingParams
from radixserve.engine.llm import gather
from radixserve.engine.multimodal import reader
from radixserve.engine.types.data import ImageFile
from tests.engine.helpers import drain, generate, gpu_style_platform, make_engine, replies, run, submit
from tests.engine.multimodal.pictures import image_part, noise, saved, user
from tests.handler.servers import wait_for
from tests.tiny_models import CHAT_TEMPLATE

GREEDY = SamplingParams(temperature=0, max_tokens=8, ignore_eos=True)
NUM_TILES = 5  # of `noise()`


class WatchedTower:
    """Counts tiles, and can hold them up or fail them."""

    def __init__(self, engine):
        self.encoder = engine.image_encoder
        self.num_tiles, self.error = 0, None
        self.gate = threading.Event()
        self.gate.set()
        self._embed, self.encoder.tower.embed = self.encoder.tower.embed, self.embed

    def embed(self, tile):
        self.num_tiles += 1
        assert self.gate.wait(60)
        if self.error:
            raise self.error
        return self._embed(tile)


@pytest.fixture
def engine(idefics, monkeypatch):
    monkeypatch.setattr("radixserve.engine.multimodal.encoder._count_workers", lambda device: 2)
    return make_engine(idefics, kv_cache_tokens=2048)


@pytest.fixture
def tower(engine):
    return WatchedTower(engine)


def prompt(engine, *parts):
    return engine.tokenizer.render_chat([user(*parts)])


def test_a_repeated_picture_skips_decoding_encoding_and_prefill(engine, tower, monkeypatch):
    first = generate(engine, prompt(engine, image_part(noise()), "x"))
    another_file = saved(noise(), "WEBP", lossless=True)
    assert generate(engine, prompt(engine, image_part(another_file), "x")).token_ids == first.token_ids
    monkeypatch.delattr(reader, "decode_image")
    third = generate(engine, prompt(engine, image_part(noise()), "y"))
    assert third.usage.cached_tokens == first.prompt_token_ids.index(engine.tokenizer.encode("x")[1])
    assert tower.num_tiles == NUM_TILES


def test_pixels_shape_detail_and_salt_each_keep_pictures_apart(engine):
    wide = noise(80, 20)
    tall = Image.frombytes("RGB", (20, 80), wide.tobytes())
    parts = [image_part(each, "low") for each in (wide, tall, noise(80, 20, seed=1))] + [image_part(wide)]
    start = len(engine.tokenizer.encode("user: "))
    usages = [generate(engine, prompt(engine, part)).usage for part in parts]
    assert [each.cached_tokens for each in usages] == [0, start, start, start]
    assert usages[0].prompt_tokens < usages[3].prompt_tokens
    assert generate(engine, prompt(engine, parts[0]), cache_salt="other").usage.cached_tokens == 0


def test_requests_that_arrive_together_share_one_encoding(engine, tower):
    run(engine, [(prompt(engine, text, image_part(noise())), GREEDY) for text in "abc"])
    assert tower.num_tiles == NUM_TILES
    assert not tower.encoder.encodings


def test_other_streams_go_on_while_an_image_is_encoded(engine, tower):
    tower.gate.clear()
    completions = dict(
        submit(engine, each, GREEDY) for each in (prompt(engine, image_part(noise())), "hello")
    )
    with_image, without = completions.values()
    while not without.usage:
        for output in engine.step():
            gather(completions[output.request_id], output)
    assert (len(with_image.token_ids), len(without.token_ids)) == (0, 8)
    tower.gate.set()
    drain(engine, completions)
    assert len(with_image.token_ids) == 8


def test_cancelling_stops_the_encoder_and_frees_its_results(engine, tower):
    tower.gate.clear()
    request_id, _ = submit(engine, prompt(engine, image_part(noise())), GREEDY)
    engine.step()
    wait_for(lambda: tower.num_tiles == 2)  # both workers are in the tower, so every tile has been queued
    engine.cancel(request_id)
    tower.gate.set()
    tower.encoder._workers.shutdown()
    assert tower.num_tiles == 2  # those that the workers had begun
    assert not tower.encoder.encodings


def test_an_encoder_failure_ends_only_its_request(engine, tower):
    tower.error = RuntimeError("out of memory")
    completions = dict(
        submit(engine, each, GREEDY) for each in (prompt(engine, image_part(noise())), "hello")
    )
    drain(engine, completions)
    with_image, without = completions.values()
    assert with_image.error == "encoding an image failed: the engine ran out of memory on this request"
    assert (without.error, len(without.token_ids)) == (None, 8)
    tower.error = None
    assert generate(engine, prompt(engine, image_part(noise()))).token_ids


@pytest.mark.parametrize("prefix_cache", [True, False])
@pytest.mark.parametrize("style", ["cpu", "gpu"])
def test_preemption_choices_and_neighbours_change_nothing(engine, idefics, style, prefix_cache):
    params = SamplingParams(temperature=1, seed=3, n=3, max_tokens=60, ignore_eos=True)
    jobs = [(prompt(engine, image_part(noise(seed=seed)), "the fox"), params) for seed in range(3)]
    expected = [run(engine, [job])[0] for job in jobs]
    platform = gpu_style_platform(max_batch_tokens=16) if style == "gpu" else None
    tight = make_engine(
        idefics, platform, kv_cache_tokens=256, max_batch_tokens=16, prefix_cache=prefix_cache
    )
    tower = WatchedTower(tight)
    assert replies(run(tight, jobs)) == replies(expected)
    assert tight.stats()["preemptions"]
    assert tower.num_tiles == 3 * NUM_TILES


@pytest.mark.parametrize("method", ["lookahead", "draft"])
def test_speculation_changes_nothing(engine, idefics, method):
    speculative = {"method": method, "model": idefics if method == "draft" else None, "adaptive": False}
    drafting = make_engine(idefics, kv_cache_tokens=512, speculative=speculative)
    jobs = [(prompt(engine, image_part(noise(seed=seed)), "the fox"), GREEDY) for seed in range(2)]
    assert replies(run(drafting, jobs)) == replies(run(engine, jobs))


def test_tiles_that_a_long_queue_could_not_keep_are_made_again(engine, monkeypatch):
    data = prompt(engine, image_part(noise()))
    expected = generate(engine, data, cache_salt="kept")
    monkeypatch.setattr(reader, "_MAX_HELD_TILE_BYTES", 0)
    assert [image.tiles for image in engine.prepare("", data, GREEDY).images.values()] == [None]
    assert generate(engine, data).token_ids == expected.token_ids


@pytest.mark.parametrize("texts", [["<image>"], ["a <ima", "ge> b"], ["<", "image>", "<<image>"]])
def test_the_placeholder_in_a_users_text_is_no_image(engine, texts):
    data = prompt(engine, *texts, image_part(noise()), *texts)
    text = "".join(texts)
    assert data[0].text == f"<s>user: {text}"
    assert data[1] == ImageFile(saved(noise()))
    assert data[2].text == f"{text}</s>assistant:"
    assert generate(engine, data).token_ids
    assert generate(engine, prompt(engine, *texts)).token_ids


def test_strings_and_parts_suit_either_kind_of_template(engine, idefics, tiny_model):
    assert engine.tokenizer.render_chat([{"role": "user", "content": "hi"}]) == prompt(engine, "hi")
    for_strings = make_engine(idefics, chat_template=CHAT_TEMPLATE, kv_cache_tokens=64)
    before, _, after = prompt(for_strings, "a", image_part(noise()), "b")
    assert (before.text, after.text) == ("<s>user: a\n", "\nb</s>assistant:")
    text_only = make_engine(tiny_model, kv_cache_tokens=64)
    assert prompt(text_only, "a", "b")[0].text == "<s>user: a\nb</s>assistant:"
    with pytest.raises(RequestError, match="text only"):
        prompt(text_only, image_part(noise()))
    with pytest.raises(RequestError, match="text only"):
        text_only.prepare("", [ImageFile(saved(noise()))], GREEDY)


def test_each_role_gets_the_form_that_the_template_takes_for_it(idefics):
    """Published ones print a system prompt or a tool's result as it comes, and end each part with a space."""
    template = (
        "{% for each in messages %}{% if each.role in ('system', 'tool') or each.content is string %}"
        "{{ each.content }}{% else %}{% for part in each.content %}{{ part.text }} {% endfor %}{% endif %}|"
        "{% endfor %}"
    )
    tokenizer = make_engine(idefics, chat_template=template, kv_cache_tokens=64).tokenizer
    parts, roles = user("a", "b")["content"], ("system", "user", "assistant", "tool")
    for content, expected in (("a", "a|a|a|a|"), (parts, "a\nb|a b |a b |a\nb|")):
        assert (
            tokenizer.render_chat([{"role": each, "content": content} for each in roles])[0].text == expected
        )


def test_bad_parts_are_refused_with_the_reason(idefics):
    engine = make_engine(idefics, max_model_len=128)
    for parts, reason in [
        ([image_part(b"not an image")], "not a readable"),
        ([image_part(noise())] * 33, "33 images, but at most 32"),
        ([image_part(noise())] * 8, "overflow the context of 128"),
        ([image_part(noise(), "ultra")], "detail must be"),
        ([{"type": "image", "image": 7}], "must be a file's bytes"),
        ([{"type": "image_url", "image_url": {"url": "picture.png"}}], "data URL"),
        ([{"type": "audio"}], "must be text or an image"),
    ]:
        with pytest.raises(RequestError, match=f"^messages: .*{reason}"):
            engine.prepare("", prompt(engine, *parts), GREEDY)
    with pytest.raises(RequestError, match="each must be a mapping"):
        engine.tokenizer.render_chat(["hello"])
    blind = make_engine(idefics, chat_template="{{ messages[0].role }}", kv_cache_tokens=64)
    with pytest.raises(RequestError, match="shows 0 of their 1 images"):
        prompt(blind, image_part(noise()))


def test_llm_chat_takes_bytes_pil_images_and_data_urls(llava):
    url = f"data:image/png;base64,{base64.b64encode(saved(noise())).decode()}"
    parts = [
        image_part(noise()),
        noise(),
        {"type": "image", "image": noise().convert("CMYK")},
        {"type": "image_url", "image_url": {"url": url, "detail": "high"}},
        {"type": "image_url", "image_url": {"url": url, "detail": "original"}},
        image_part(noise(seed=1)),
    ]
    llm = LLM(llava, device="cpu", kv_cache_tokens=512)
    *same, other = llm.chat([[user(part, "what")] for part in parts], GREEDY, progress=False)
    assert [each.token_ids for each in same] == [same[0].token_ids] * 5
    assert other.token_ids != same[0].token_ids


def test_a_picture_restored_from_disk_needs_no_encoder_and_is_no_other_picture(idefics, tmp_path):
    first, restarted = (make_engine(idefics, offload={"disk_path": tmp_path}) for _ in range(2))
    question = prompt(first, image_part(noise()), "What is in this picture, and where was it taken?")
    computed = generate(first, question, logprobs=1)
    first.connector.flush()
    tower = WatchedTower(restarted)
    assert generate(restarted, question, logprobs=1).choices == computed.choices
    assert tower.num_tiles == 0
    generate(restarted, prompt(restarted, image_part(noise(seed=1)), "What is in this picture?"))
    assert tower.num_tiles == NUM_TILES


@pytest.mark.parametrize("method", ["ngram", "lookahead", "draft"])
def test_speculation_leaves_a_reply_about_a_picture_as_it_is(idefics, engine, method):
    options = {"method": method, "model": idefics if method == "draft" else None, "adaptive": False}
    question = prompt(engine, image_part(noise()), "x")
    drafted = generate(make_engine(idefics, speculative=options), question, logprobs=1)
    assert drafted.choices == generate(engine, question, logprobs=1).choices


def test_a_warm_prompt_is_pinned_past_its_image(idefics, tmp_path):
    url = f"data:image/png;base64,{base64.b64encode(saved(noise())).decode()}"
    messages = [user({"type": "image_url", "image_url": url}, "The quick brown fox")]
    (tmp_path / "warm.jsonl").write_text(json.dumps({"messages": messages}))
    kv = make_engine(idefics, pinning={"warm_prompts": tmp_path / "warm.jsonl"}).stats()["kv"]
    assert kv["pinned_pages"] == kv["cached_pages"] > 1
