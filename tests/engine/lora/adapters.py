"""Random adapters, as PEFT writes them."""

import shutil

import torch
from peft import LoraConfig, get_peft_model

from tests.engine.helpers import load_reference


def save_adapter(model, folder, seed=0, base=None, **options):
    """Gives PEFT's model. An adapter that is there already is replaced by a rename."""
    base = base or load_reference(model)
    if "target_modules" not in options:
        linear = (name for name, each in base.named_modules() if isinstance(each, torch.nn.Linear))
        options["target_modules"] = [name for name in linear if "layers." in name and "kv_b_proj" not in name]
    adapted = get_peft_model(
        base, LoraConfig(**{"r": 8, "lora_alpha": 12, "task_type": "CAUSAL_LM"} | options)
    )
    generator = torch.Generator().manual_seed(seed)
    for name, parameter in adapted.named_parameters():
        if "lora_A" in name or "lora_B" in name:
            parameter.data.copy_(0.1 * torch.randn(parameter.shape, generator=generator))
    draft = folder.with_name(f".{folder.name}")
    adapted.save_pretrained(draft, save_embedding_layers=False)
    folder.mkdir(exist_ok=True)
    for path in draft.glob("adapter_*"):
        path.replace(folder / path.name)
    shutil.rmtree(draft)
    return adapted.eval()
