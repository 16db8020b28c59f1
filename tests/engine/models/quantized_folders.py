"""Quantize a tiny model's folder as others do. Each writer gives the values that its matrices then have."""

import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM

from tests.engine.models.checks import edit_config

SIZES = {"hidden_size": 128, "intermediate_size": 192, "dtype": torch.float32}


def compress(folder, target, preset, **weight_options):
    """With compressed-tensors. One matrix is on the ignore list, so a projection has parts of both kinds."""
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization import (
        QuantizationConfig,
        apply_quantization_config,
        preset_name_to_scheme,
    )
    from compressed_tensors.quantization.lifecycle.forward import fake_quantize
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    model = AutoModelForCausalLM.from_pretrained(folder).requires_grad_(False)
    scheme = preset_name_to_scheme(preset, ["Linear"])
    scheme.weights = args = scheme.weights.model_copy(update=weight_options)
    config = QuantizationConfig(
        config_groups={"all": scheme}, ignore=["lm_head", "model.layers.0.self_attn.k_proj"]
    )
    apply_quantization_config(model, config)
    values = {}
    for name, module in model.named_modules():
        if hasattr(module, "weight_scale"):
            weight, (rows, columns) = module.weight, torch.atleast_2d(module.weight_scale).shape
            blocks, overall = weight.unflatten(1, (columns, -1)).unflatten(0, (rows, -1)), None
            if hasattr(module, "weight_global_scale"):
                overall = module.weight_global_scale.copy_(generate_gparam(weight.min(), weight.max()))
            scale, zero = calculate_qparams(blocks.amin((1, 3)), blocks.amax((1, 3)), args, overall)
            module.weight_scale.copy_(scale.view_as(module.weight_scale))
            module.weight_zero_point.copy_(zero.view_as(module.weight_zero_point))
            values[f"{name}.weight"] = fake_quantize(
                weight, module.weight_scale, module.weight_zero_point, args, global_scale=overall
            )
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    save_file(
        {name: each.contiguous() for name, each in model.state_dict().items()}, target / "model.safetensors"
    )
    compressor.update_config(target)
    return values


def _each_matrix(folder, target, config, convert):
    tensors, values = load_file(folder / "model.safetensors"), {}
    for name in [name for name in tensors if name.endswith("_proj.weight")]:
        stored, values[name] = convert(tensors.pop(name).float())
        tensors |= {name.removesuffix("weight") + key: each.contiguous() for key, each in stored.items()}
    save_file(tensors, target / "model.safetensors")
    edit_config(target, quantization_config=config)
    return values


def _round(weight, bits, groups, symmetric=False):
    """Codes, and each group's float16 scale and zero point. `groups` has the group of each input."""
    members = [weight[:, groups == group] for group in range(int(groups.max()) + 1)]
    low, high = (torch.stack([reduce(each, 1) for each in members], 1) for reduce in (torch.amin, torch.amax))
    scales = ((high - low) / (2**bits - 1)).half()
    zeros = (
        torch.full_like(low, 2 ** (bits - 1)) if symmetric else (-low / scales).round().clamp(1, 2**bits - 1)
    )
    codes = (weight / scales[:, groups] + zeros[:, groups]).round().clamp(0, 2**bits - 1)
    return codes.long(), scales, zeros.long(), (codes - zeros[:, groups]) * scales[:, groups]


def _words(fields, bits):
    """Each row as one string of bits, from the lowest on."""
    digits = (fields[..., None] >> torch.arange(bits) & 1).view(len(fields), -1, 32)
    return (digits << torch.arange(32)).sum(2).int()


def gptq(folder, target, bits=4, group_size=64, desc_act=False, sym=False, checkpoint_format="gptq"):
    def convert(weight):
        inputs = weight.shape[1]
        groups = torch.arange(inputs) // (inputs if group_size < 0 else group_size)
        groups = (
            groups[torch.randperm(inputs, generator=torch.Generator().manual_seed(0))] if desc_act else groups
        )
        codes, scales, zeros, values = _round(weight, bits, groups, sym)
        zeros = _words(zeros.T.contiguous() - int(checkpoint_format == "gptq"), bits)
        return {
            "qweight": _words(codes, bits).T,
            "qzeros": zeros,
            "scales": scales.T,
            "g_idx": groups.int(),
        }, values

    config = {"bits": bits, "group_size": group_size, "desc_act": desc_act, "sym": sym}
    return _each_matrix(
        folder, target, config | {"quant_method": "gptq", "checkpoint_format": checkpoint_format}, convert
    )


def awq(folder, target):
    def words(fields):
        return _words(fields.T.unflatten(1, (-1, 8))[..., [0, 2, 4, 6, 1, 3, 5, 7]].flatten(1), 4)

    def convert(weight):
        codes, scales, zeros, values = _round(weight, 4, torch.arange(weight.shape[1]) // 64)
        return {"qweight": words(codes), "qzeros": words(zeros), "scales": scales.T}, values

    config = {"quant_method": "awq", "bits": 4, "group_size": 64, "zero_point": True, "version": "GEMM"}
    return _each_matrix(folder, target, config, convert)


def fp8(folder, target, block=None):
    """As DeepSeek's, whose last blocks may be short, or with one scale for a matrix as AutoFP8's."""

    def convert(weight):
        height, width = block or weight.shape
        scales = (0.5 + torch.rand(-(-weight.shape[0] // height), -(-weight.shape[1] // width))) / 200
        spread = scales.repeat_interleave(height, 0).repeat_interleave(width, 1)[
            : len(weight), : weight.shape[1]
        ]
        codes = (weight / spread).to(torch.float8_e4m3fn)
        stored = (
            {"weight_scale_inv": scales}
            if block
            else {"weight_scale": scales[0, 0], "input_scale": torch.ones(())}
        )
        return {"weight": codes, **stored}, codes.float() * spread

    return _each_matrix(folder, target, {"quant_method": "fp8", "weight_block_size": block}, convert)
