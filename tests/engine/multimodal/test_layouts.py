"""Models whose images move later positions, add features at several layers, or see themselves whole."""

import re
import shutil

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForImageTextToText

from radixserve.engine import RequestError, SamplingParams
from radixserve.engine.types.data import TextData
from tests.engine.helpers import generate, gpu_style_platform, make_engine, record_logits, replies, run
from tests.engine.models.checks import TOLERANCE, edit_config, exact_engine
from tests.engine.models.recent import ATTENTION, HYBRIDS
from tests.engine.models.test_families import GEMMA
from tests.engine.multimodal.pictures import image_part, noise, user
from tests.tiny_models import PARTS_TEMPLATE, TEXT_CONFIG, VISION_CONFIG, byte_level_tokenizer, roughen

QWEN_VISION = {"depth": 2, "hidden_size": 32, "intermediate_size": 48, "num_heads": 2, "patch_size": 4}
QWEN_VISION |= {"out_hidden_size": 64, "num_position_embeddings": 16}
GEMMA4_VISION = VISION_CONFIG | {"num_key_value_heads": 2, "head_dim": 16, "position_embedding_size": 128}
GEMMA4_AUDIO = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "output_proj_dims": 16}
MROPE = {"rope_type": "default", "rope_theta": 100.0, "mrope_section": [2, 2, 2], "mrope_interleaved": True}
MODELS = {
    "qwen3_vl": (
        {"head_dim": 12, "rope_parameters": MROPE},
        QWEN_VISION | {"deepstack_visual_indexes": [0, 1]},
    ),
    "qwen3_5": (HYBRIDS["qwen3_5_text"] | {"rope_parameters": MROPE}, QWEN_VISION),
    "gemma3": (GEMMA, VISION_CONFIG),
    "gemma4": (ATTENTION["gemma4_text"], GEMMA4_VISION | {"use_clipped_linears": True}),
    "gemma4 with experts": (
        ATTENTION["gemma4_text with experts"] | {"use_bidirectional_attention": "vision"},
        GEMMA4_VISION | {"standardize": True},
    ),
    "mistral3": ({"model_type": "mistral"}, VISION_CONFIG | {"model_type": "pixtral", "head_dim": 16}),
}
PICTURES = [noise(40, 24), noise(16, 50, seed=1)]
MESSAGES = [user("look\n", image_part(PICTURES[0]), "the fox", image_part(PICTURES[1]), "and this")]


def save(folder, name):
    """Returns what turns a text and its pictures into the inputs of transformers' model."""
    (text_config, vision_config), name = MODELS[name], name.split()[0]
    tokenizer, template = byte_level_tokenizer(), "{{ bos_token }}" + PARTS_TEMPLATE
    tokenizer.add_tokens(["\n\n\n"])
    tokenizer._set_model_specific_special_tokens(
        {"image_token": "<image>", "boi_token": "<boi>", "eoi_token": "<eoi>"}
    )
    tokenizer.add_tokens(["<image>", "<boi>", "<eoi>", "[IMG_BREAK]", "[IMG_END]"], special_tokens=True)
    config = {"image_token_id": (image_id := tokenizer.convert_tokens_to_ids("<image>"))}
    tokenizer.chat_template = template = (
        template.replace("<image>", "<boi>") if name == "gemma3" else template
    )
    if name == "gemma3":
        config["mm_tokens_per_image"] = 16
        images = transformers.Gemma3ImageProcessorPil(size={"height": 32, "width": 32})
        processor = transformers.Gemma3Processor(images, tokenizer, template, 16)
    elif name == "gemma4":
        config |= {
            f"{each}_token_id": tokenizer.convert_tokens_to_ids(f"<{each}>") for each in ("boi", "eoi")
        }
        config["audio_config"] = dict(GEMMA4_AUDIO)
        processor = transformers.Gemma4ImageProcessorPil(patch_size=8, max_soft_tokens=140)
    elif name == "mistral3":
        processor = transformers.PixtralImageProcessorPil(size={"longest_edge": 32}, patch_size=8)
    else:
        processor = transformers.Qwen2VLImageProcessorPil(
            patch_size=4, size={"shortest_edge": 64, "longest_edge": 1024}
        )
    tokenizer.save_pretrained(folder)
    whole = AutoConfig.for_model(
        name, text_config=TEXT_CONFIG | text_config, vision_config=dict(vision_config), **config
    )
    torch.manual_seed(0)
    roughen(AutoModelForImageTextToText.from_config(whole)).bfloat16().save_pretrained(folder)
    processor.save_pretrained(folder)

    def prepare(messages, pictures):
        text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        if name == "gemma3":
            return processor(
                text=text, images=pictures, add_special_tokens=False, return_tensors="pt"
            ), image_id
        if name == "mistral3":
            inputs = processor(pictures, patch_size=16, return_tensors="pt")
            sizes = (torch.as_tensor(inputs["image_sizes"]) // 16).tolist()
            spelt = [
                "[IMG_BREAK]".join(["<image>" * columns] * rows) + "[IMG_END]" for rows, columns in sizes
            ]
        elif name == "gemma4":
            inputs = processor(pictures, return_tensors="pt")
            spelt = [f"<boi>{'<image>' * int(count)}<eoi>" for count in inputs["num_soft_tokens_per_image"]]
        else:
            inputs = processor(pictures, return_tensors="pt")
            spelt = ["<image>" * count for count in (inputs["image_grid_thw"].prod(1) // 4).tolist()]
        text = "".join(map("".join, zip(text.split("<image>"), [*spelt, ""], strict=True)))
        return {**inputs, **tokenizer(text, add_special_tokens=False, return_tensors="pt")}, image_id

    return prepare


@pytest.mark.parametrize(("name", "backend"), [*((name, "cpu") for name in MODELS), ("qwen3_vl", "triton")])
def test_logits_match_transformers_chunked_and_cached(tmp_path, name, backend):
    prepare, reference = (
        save(tmp_path, name),
        AutoModelForImageTextToText.from_pretrained(tmp_path, dtype=torch.float32),
    )
    engine = exact_engine(tmp_path, backend, max_batch_tokens=7)
    for messages in (MESSAGES, [*MESSAGES, user("a dog")])[: 2 if backend == "cpu" else 1]:
        rows, (inputs, image_id) = record_logits(engine), prepare(messages, PICTURES)
        completion = generate(engine, engine.tokenizer.render_chat(messages), max_tokens=3, ignore_eos=True)
        assert completion.prompt_token_ids == inputs["input_ids"][0].tolist()
        token_ids = torch.tensor([completion.prompt_token_ids + completion.token_ids[:-1]])
        given = {key: value for key, value in inputs.items() if key.startswith(("pixel", "image"))}
        if kinds := {"gemma3": "token_type_ids", "mistral3": None}.get(name, "mm_token_type_ids"):
            given[kinds] = (token_ids == image_id).int()
        with torch.no_grad():
            expected = reference(input_ids=token_ids, **given).logits[0, -3:]
        torch.testing.assert_close(torch.stack(rows), expected, atol=TOLERANCE, rtol=0)
    assert backend != "cpu" or image_id not in token_ids[0, completion.usage.cached_tokens :]


@pytest.mark.parametrize("name", ["qwen3_5", "gemma3", "gemma4 with experts"])
def test_a_reply_is_the_same_in_a_crowd_with_graphs_and_drafts(tmp_path, name):
    save(tmp_path, name)
    plain, params = make_engine(tmp_path), SamplingParams(max_tokens=12, seed=1, logprobs=1, n=2)
    jobs = [(plain.tokenizer.render_chat(MESSAGES), params), ([TextData("the fox")], params)]
    expected = [run(plain, [job])[0].choices for job in jobs]
    for speculative in ({}, {"method": "lookahead", "adaptive": False}):
        assert (
            replies(run(make_engine(tmp_path, gpu_style_platform(13), speculative=speculative), jobs))
            == expected
        )


def test_gemma_4_has_a_smaller_grid_at_low_detail(tmp_path):
    save(tmp_path, "gemma4")
    engine = make_engine(tmp_path)
    prompts = (
        engine.tokenizer.render_chat([user(image_part(PICTURES[0], each))]) for each in ("low", "high")
    )
    low, high = (generate(engine, prompt, max_tokens=1).usage.prompt_tokens for prompt in prompts)
    assert high - low == 9 * 15 - 6 * 10


def store_in_fp8(folder, part):
    """The MLPs' matrices of one part, with scales of 1. Gives the folder of floats with the same values."""
    tensors = load_file(folder / "model.safetensors")
    names = [name for name in tensors if re.search(rf"{part}.*mlp.*weight", name)]
    rounded = {name: tensors[name].to(torch.float8_e4m3fn) for name in names}
    floats = shutil.copytree(folder, folder.with_name("floats"))
    save_file(
        tensors | {name: each.bfloat16() for name, each in rounded.items()}, floats / "model.safetensors"
    )
    scales = {f"{name}_scale": torch.ones(1) for name in names}
    save_file(tensors | rounded | scales, folder / "model.safetensors")
    edit_config(folder, quantization_config={"quant_method": "fp8", "activation_scheme": "dynamic"})
    return floats


def test_a_quantized_language_model_takes_images(tmp_path):
    save(folder := tmp_path / "model", "qwen3_vl")
    floats, logits = store_in_fp8(folder, "language_model"), []
    edit_config(floats, quantization_config={"quant_method": "awq"})  # whose library isn't installed
    for each in (floats, folder):
        rows = record_logits(engine := exact_engine(each))
        generate(engine, engine.tokenizer.render_chat(MESSAGES), max_tokens=1)
        logits.append(rows[0])
    torch.testing.assert_close(*logits, atol=TOLERANCE, rtol=0)


def test_a_quantized_tower_is_left_out_and_text_is_served(tmp_path, caplog):
    save(folder := tmp_path / "model", "qwen3_vl")
    store_in_fp8(folder, "visual")
    engine = make_engine(folder)
    assert "serves text only" in caplog.text
    assert generate(engine, [TextData("the fox")], max_tokens=1).token_ids
    with pytest.raises(RequestError, match="image"):
        generate(engine, engine.tokenizer.render_chat(MESSAGES))


def test_an_audio_tower_alone_takes_no_images(tmp_path):
    save(tmp_path, "gemma4")
    tensors = load_file(path := tmp_path / "model.safetensors")
    save_file({name: each for name, each in tensors.items() if "vision" not in name}, path)
    assert not make_engine(tmp_path).tokenizer.takes_images
