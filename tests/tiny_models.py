"""Small random checkpoints, with tokenizers trained on the spot."""

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers, processors, trainers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

VOCAB_SIZE = 512
SPECIAL_TOKENS = ["<unk>", "<s>", "</s>"]
CHAT_TEMPLATE = (
    "{{ bos_token }}{% for message in messages %}{{ message.role }}: {{ message.content }}{{ eos_token }}"
    "{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)
CORPUS = [
    "The quick brown fox jumps over the lazy dog, and then the dog chases the fox into the forest.",
    "A system tells the user what the assistant can answer: questions about weather, names and numbers.",
    '{"name": "value", "items": [1, 2, 3], "nested": {"enabled": true, "other": false, "none": null}}',
    "Voilà un café naïve, 你好，世界, and an emoji 🙂 to finish with something different.",  # noqa: RUF001
]


def byte_level_tokenizer():
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(
        vocab_size=500, special_tokens=SPECIAL_TOKENS, initial_alphabet=alphabet, show_progress=False
    )
    tokenizer.train_from_iterator(CORPUS, trainer)
    return _wrap(tokenizer)


def sentencepiece_tokenizer():
    """As Llama 2's: a mark for spaces, and a token for each byte of an unknown character."""
    pieces = [*SPECIAL_TOKENS, *(f"<0x{byte:02X}>" for byte in range(256)), *"▁abcdefghijklmnopqrstuvwxyzé"]
    merges = [("▁", "t"), ("h", "e"), ("▁t", "he"), ("▁", "a"), ("o", "x"), ("▁", "f"), ("▁f", "ox")]
    vocabulary = {piece: index for index, piece in enumerate(pieces + ["".join(pair) for pair in merges])}
    tokenizer = Tokenizer(models.BPE(vocabulary, merges, unk_token="<unk>", byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    tokenizer.decoder = decoders.Sequence(
        [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", left=1)]
    )
    return _wrap(tokenizer)


def _wrap(tokenizer):
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    return PreTrainedTokenizerFast(
        tokenizer_object=tokenizer,
        unk_token="<unk>",
        bos_token="<s>",
        eos_token="</s>",
        chat_template=CHAT_TEMPLATE,
    )


TEXT_CONFIG = {
    "vocab_size": VOCAB_SIZE,
    "hidden_size": 64,
    "intermediate_size": 112,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 2048,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
VISION_CONFIG = {
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "image_size": 32,
    "patch_size": 8,
}
# As LLaVA's: no BOS, and nothing shown for content that is a plain string.
PARTS_TEMPLATE = (
    "{% for message in messages %}{{ message.role }}: {% for part in message.content %}"
    "{% if part.type == 'image' %}<image>{% elif part.type == 'text' %}{{ part.text }}{% endif %}"
    "{% endfor %}{{ eos_token }}{% endfor %}{% if add_generation_prompt %}assistant:{% endif %}"
)


def save_tiny_model(
    folder, model_type="llama", dtype=torch.bfloat16, tokenizer=None, max_shard_size="1GB", seed=0, **config
):
    torch.manual_seed(seed)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **TEXT_CONFIG | config))
    roughen(model).to(dtype).save_pretrained(folder, max_shard_size=max_shard_size)
    (tokenizer or byte_level_tokenizer()).save_pretrained(folder)
    return folder


def save_tiny_vision_model(folder, model_type, /, **text_config):
    """LLaVA takes 16 tokens for an image, and Idefics3 and SmolVLM take 4 for each of up to 5 tiles."""
    tokenizer = sentencepiece_tokenizer() if model_type == "llava" else byte_level_tokenizer()
    tokenizer.add_tokens(["<image>", "<fake_token_around_image>", "<global-img>"], special_tokens=True)
    tokenizer.chat_template = None if model_type != "gemma3" else CHAT_TEMPLATE
    config, vision_config = {"image_token_id": tokenizer.convert_tokens_to_ids("<image>")}, VISION_CONFIG
    if model_type == "gemma3":
        processor, config = tokenizer, {"mm_tokens_per_image": 4}
    elif model_type == "llava":
        vision_config = {"model_type": "clip_vision_model", **vision_config}
        images = transformers.CLIPImageProcessorPil(size={"shortest_edge": 32}, crop_size=32)
        processor = transformers.LlavaProcessor(
            images, tokenizer, 8, "default", PARTS_TEMPLATE, num_additional_image_tokens=1
        )
    else:
        config |= {"scale_factor": 2, "pad_token_id": 0}
        kind = "Idefics3" if model_type == "idefics3" else "SmolVLM"
        images = getattr(transformers, f"{kind}ImageProcessorPil")(
            size={"longest_edge": 64}, max_image_size={"longest_edge": 32}
        )
        processor = transformers.Idefics3Processor(images, tokenizer, 4, "{{ bos_token }}" + PARTS_TEMPLATE)
    text_config = {"model_type": "llama", **TEXT_CONFIG, **text_config}
    whole = AutoConfig.for_model(
        model_type, text_config=text_config, vision_config=dict(vision_config), **config
    )
    torch.manual_seed(0)
    model = transformers.AutoModelForImageTextToText.from_config(whole)
    roughen(model).to(torch.bfloat16).save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder


@torch.no_grad()
def roughen(model):
    """The usual start (tiny matrices, unit norms, zero biases) would hide most mistakes."""
    for parameter in model.parameters():
        parameter += torch.randn_like(parameter) * (0.2 if parameter.ndim == 1 else 0.15)
    for name, buffer in model.named_buffers():
        if name.endswith("correction_bias"):
            buffer += torch.randn_like(buffer) * 0.2
    return model
