"""Which of a GGUF file's tensors hold one that a family asks for."""

import re
from collections.abc import Callable, Container

# The `gguf` package maps names onto GGUF's one to one. These are the rest: names within a layer, each with
# the ways in which files store it. One that has several tensors is their rows end to end.
_SPECIAL: dict[str, list[tuple[str, ...]]] = {
    r".*experts\.\d+\.(gate_proj|w1)\.weight": [("ffn_gate_exps.weight",)],
    r".*experts\.\d+\.(up_proj|w3)\.weight": [("ffn_up_exps.weight",)],
    r".*experts\.\d+\.(down_proj|w2)\.weight": [("ffn_down_exps.weight",)],
    r".*experts\.gate_up_proj": [("ffn_gate_up_exps.weight",)],
    r".*experts\.down_proj": [("ffn_down_exps.weight",)],
    r"(mlp|mixer|block_sparse_moe)\.(gate|router)\.weight|router\.proj\.weight": [("ffn_gate_inp.weight",)],
    r".*e_score_correction_bias": [("exp_probs_b.bias",)],
    r"router\.scale": [("ffn_gate_inp.scale",)],
    r"router\.per_expert_scale": [("ffn_down_exps.scale",)],
    r"layer_scalar": [("layer_output_scale.weight",)],
    r"shared_mlp\.input_linear\.weight": [
        ("ffn_gate_shexp.weight", "ffn_up_shexp.weight"),
        ("ffn_gate.weight", "ffn_up.weight"),
    ],
    r"shared_mlp\.output_linear\.weight": [("ffn_down_shexp.weight",), ("ffn_down.weight",)],
    r"self_attn\.sinks": [("attn_sinks.weight",)],
    r"self_attn\.kv_b_proj\.weight": [("attn_k_b.weight", "attn_v_b.weight")],
    r"self_attn\.[qkv]_proj\.weight": [("attn_qkv.weight",)],
    r"self_attn\.[qkv]_proj\.bias": [("attn_qkv.bias",)],
    **{rf"{name}\.weight": [(f"nextn.{name}.weight",)] for name in ("eh_proj", "enorm", "hnorm")},
    r"shared_head\.norm\.weight": [("nextn.shared_head_norm.weight",)],
    r".*\.dt_bias": [("ssm_dt.bias",)],
    r"linear_attn\.in_proj_qkv\.weight": [("attn_qkv.weight",), ("attn_qkv_gate.weight",)],
    r"linear_attn\.in_proj_z\.weight": [("attn_gate.weight",), ("attn_qkv_gate.weight",)],
    r"linear_attn\.in_proj_a\.weight": [
        ("ssm_alpha.weight",),
        ("ssm_beta_alpha.weight",),
        ("ssm_ba.weight",),
    ],
    r"linear_attn\.in_proj_b\.weight": [("ssm_beta.weight",), ("ssm_beta_alpha.weight",), ("ssm_ba.weight",)],
}
_GPT_OSS: dict[str, list[tuple[str, ...]]] = {
    r"mlp\.experts\.gate_up_proj": [("ffn_gate_exps.weight", "ffn_up_exps.weight")],
    r"mlp\.experts\.gate_up_proj_bias": [("ffn_gate_exps.bias", "ffn_up_exps.bias")],
    r"mlp\.experts\.down_proj_bias": [("ffn_down_exps.bias",)],
}
_IN_LAYER = re.compile(r"model\.layers\.(\d+)\.(.+)")
_SUFFIXES = (".weight", ".bias")


def find_names(architecture: str, stored: Container[str]) -> Callable[[str], tuple[str, ...]]:
    """A function that gives them, or none if the file lacks the tensor."""
    import gguf

    by_name = {name: each for each, name in gguf.MODEL_ARCH_NAMES.items()}
    # Layers all have the same names, so the map needs only the first.
    usual = gguf.get_tensor_name_map(by_name[architecture], 1)
    special = [
        (re.compile(name), ways)
        for name, ways in (_SPECIAL | (_GPT_OSS if architecture == "gpt-oss" else {})).items()
    ]

    def find(name: str) -> tuple[str, ...]:
        match = _IN_LAYER.fullmatch(name)
        own, prefix = (f"model.layers.0.{match[2]}", f"blk.{match[1]}.") if match else (name, "")
        spellings = (own, own.replace("model.", "backbone.", 1))
        ways: list[tuple[str, ...]] = [
            (found.removeprefix("blk.0."),)
            for each in spellings
            if (found := usual.get_name(each, _SUFFIXES))
        ]
        ways += [
            way for pattern, others in special if match and pattern.fullmatch(match[2]) for way in others
        ]
        whole = (tuple(prefix + part for part in way) for way in ways)
        return next((way for way in whole if all(part in stored for part in way)), ())

    return find
