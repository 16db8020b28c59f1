"""Fields that other servers act on. None is ignored: each is translated into one of ours, or refused.

They are those of OpenAI, vLLM, SGLang and llama.cpp, and the samplers that clients for local models offer.
"""

from collections.abc import Mapping
from typing import Any

from radixserve.engine.types.errors import RequestError
from radixserve.handler.api.core.body import Body, parse
from radixserve.handler.api.core.json_text import JsonObject

ALIASES = {
    "extra_key": "cache_salt",
    "max_new_tokens": "max_tokens",
    "min_new_tokens": "min_tokens",
    "n_cmpl": "n",
    "n_predict": "max_tokens",
    "no_stop_trim": "include_stop_str_in_output",
    "random_seed": "seed",
    "rep_pen": "repetition_penalty",
    "repeat_penalty": "repetition_penalty",
    "sampling_seed": "seed",
    "stop_sequences": "stop",
    "thinking_budget": "thinking_token_budget",
}

# Refused unless the endpoint's body declares them. Each with the values that ask for nothing, besides false,
# 0 and what is empty. A field that only tunes one of these, as `mirostat_tau` does, changes nothing alone.
_UNSUPPORTED: Mapping[str, tuple[Any, ...]] = {
    # OpenAI's
    "function_call": ("none",),
    "functions": (),
    "modalities": (["text"],),
    "store": (),
    "suffix": (),
    "verbosity": ("medium",),
    # vLLM's
    "chat_template": (),
    "documents": (),
    "logits_processors": (),
    "logprob_token_ids": (),
    "media_io_kwargs": (),
    "mm_processor_kwargs": (),
    "prompt_embeds": (),
    "repetition_detection": (),
    "return_prompt_text": (),
    "return_token_strs": (),
    "return_tokens_as_token_ids": (),
    "structural_tag": (),
    "vllm_xargs": (),
    "watermarking": (),
    # SGLang's
    "custom_logit_processor": (),
    "images_config": (),
    "input_ids": (),
    "lora_path": (),
    "return_hidden_states": (),
    "return_prompt_token_ids": (),
    "return_routed_experts": (),
    "session_params": (),
    "stop_regex": (),
    "watermark": ({"enabled": False},),
    # llama.cpp's
    "dry_multiplier": (),
    "dynatemp_range": (),
    "grammar_lazy": (),
    "lora": (),
    "mirostat": (),
    "n_indent": (),
    "n_probs": (),
    "post_sampling_probs": (),
    "response_fields": (),
    "return_tokens": (),
    "t_max_predict_ms": (-1,),
    "top_n_sigma": (-1,),
    "typical_p": (1,),
    "xtc_probability": (),
    # Others'
    "ban_eos_token": (),
    "banned_strings": (),
    "early_stopping": (),
    "epsilon_cutoff": (),
    "eta_cutoff": (),
    "generation_config": (),
    "guidance_scale": (1,),
    "mirostat_mode": (),
    "no_repeat_ngram_size": (),
    "num_beams": (1,),
    "nvext": (),
    "penalty_alpha": (),
    "smoothing_factor": (),
    "tfs": (1,),
    "tfs_z": (1,),
    "top_a": (),
}
# Of these even 0 or an empty value asks for something.
_NEVER_SUPPORTED = (
    "audio",
    "guided_whitespace_pattern",
    "moderation",
    "thinking_token_budget",
    "web_search_options",
)
_PENALTIES = {"repetition_penalty": 1, "frequency_penalty": 0, "presence_penalty": 0}


def translate_aliases(fields: JsonObject) -> dict[str, str]:
    """Rename them in place. Returns the name that the client used for each of ours."""
    if fields.get("n_predict") == -1:  # llama.cpp's for no limit
        fields["n_predict"] = fields.get("max_tokens", 2**31)
    if fields.get("do_sample") is False:
        fields["temperature"] = 0
    sent_names = {}
    for alias, name in ALIASES.items():
        if alias not in fields or fields[alias] == []:
            continue
        if name not in fields:
            fields[name], sent_names[name] = fields[alias], alias
        elif fields[name] != fields[alias]:
            raise RequestError(alias, f"means the same as {sent_names.get(name, name)}, but differs from it")
    return sent_names


def parse_body(fields: JsonObject, shape: type[Body]) -> Body:
    declared = getattr(shape, "__struct_fields__", ())
    for name in fields:
        is_unsupported = name in _UNSUPPORTED and fields[name] and fields[name] not in _UNSUPPORTED[name]
        if (is_unsupported or name in _NEVER_SUPPORTED) and name not in declared:
            raise RequestError(name, "is not supported by this server")
    has_penalty = any(fields.get(name, neutral) != neutral for name, neutral in _PENALTIES.items())
    if has_penalty and fields.get("repeat_last_n", -1) != -1:
        raise RequestError(
            "repeat_last_n", "is not supported by this server, whose penalties see every token"
        )
    return parse(fields, shape)
