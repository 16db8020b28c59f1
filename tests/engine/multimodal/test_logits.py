import shutil

import pytest
import torch
from PIL import Image
from safetensors.torch import load_file, save_file
from transformers import AutoModelForImageTextToText, Idefics3Processor, LlavaProcessor

from tests.engine.helpers import generate, record_logits
from tests.engine.models.checks import TOLERANCE, exact_engine
from tests.engine.multimodal.pictures import image_part, noise, user


def assert_reply_matches(engine, folder, messages, pictures, tolerance=TOLERANCE, **image_options):
    """Both the prompt's tokens and the logits behind the reply are transformers'."""
    rows = record_logits(engine)
    completion = generate(engine, engine.tokenizer.render_chat(messages), max_tokens=2, ignore_eos=True)
    reference = AutoModelForImageTextToText.from_pretrained(folder, dtype=torch.float32)
    processor_class = LlavaProcessor if reference.config.model_type == "llava" else Idefics3Processor
    processor = processor_class.from_pretrained(folder)
    text = processor.apply_chat_template(messages, add_generation_prompt=True)
    lacks_bos = not text.startswith(processor.tokenizer.bos_token)
    inputs = processor(
        text=text, images=pictures, add_special_tokens=lacks_bos, return_tensors="pt", **image_options
    )
    assert completion.prompt_token_ids == inputs["input_ids"][0].tolist()
    assert completion.prompt_token_ids.count(processor.tokenizer.bos_token_id) == 1
    token_ids = torch.tensor([completion.prompt_token_ids + completion.token_ids[:-1]])
    with torch.no_grad():
        expected = reference(input_ids=token_ids, pixel_values=inputs["pixel_values"]).logits[0, -2:]
    torch.testing.assert_close(torch.stack(rows), expected, atol=tolerance, rtol=0)
    return completion


@pytest.mark.parametrize("model", ["idefics", "smolvlm", "llava"])
def test_images_across_turns_match_transformers_chunked_and_cached(request, model):
    folder = request.getfixturevalue(model)
    engine = exact_engine(folder, max_batch_tokens=7)  # less than any image
    pictures = [noise(), noise(20, 70, seed=1), noise(3, 3, seed=2)]
    messages = [user("look", image_part(pictures[0]), image_part(pictures[1]), "the fox")]
    first = assert_reply_matches(engine, folder, messages, pictures[:2])
    messages += [{**user("a dog"), "role": "assistant"}, user(image_part(pictures[2]), "and this")]
    second = assert_reply_matches(engine, folder, messages, pictures)
    assert second.usage.cached_tokens >= first.usage.prompt_tokens


def test_an_image_matches_through_the_triton_back_end(llava):
    assert_reply_matches(exact_engine(llava, "triton"), llava, [user(image_part(noise()), "a")], [noise()])


def test_llava_loads_from_the_tensor_names_that_it_was_published_with(llava, tmp_path):
    shutil.copytree(llava, tmp_path, dirs_exist_ok=True)
    renamed = {}
    for name, tensor in load_file(llava / "model.safetensors").items():
        name = name.removeprefix("model.").replace("vision_model.", "").replace("language_model.model.", "")
        name = name.removeprefix("language_model.").replace("vision_tower.", "vision_tower.vision_model.")
        if not name.startswith(("vision_tower", "multi_modal_projector")):
            name = f"language_model.{name}" if name == "lm_head.weight" else f"language_model.model.{name}"
        renamed[name] = tensor
    save_file(renamed, tmp_path / "model.safetensors")
    engine = exact_engine(tmp_path)
    assert_reply_matches(engine, llava, [user(image_part(noise()), "a")], [noise()])
    text_bytes = sum(each.nbytes for name, each in renamed.items() if name.startswith("language_model"))
    other_bytes = sum(each.nbytes for each in renamed.values()) - text_bytes
    assert engine.stats()["weight_bytes"] == text_bytes + 2 * other_bytes  # the tower is float32 on CPU


def test_real_smolvlm_matches_transformers():
    model, picture = "HuggingFaceTB/SmolVLM-256M-Instruct", Image.new("RGB", (300, 200), "red")
    messages = [user(image_part(picture, "low"), "What colour is this? Answer in one word.")]
    completion = assert_reply_matches(
        exact_engine(model, dtype="float32"),
        model,
        messages,
        [picture],
        tolerance=2e-3,
        do_image_splitting=False,
    )
    assert "red" in completion.text.lower()
