"""Makes a model of transformers on the meta device from its config.json alone, with LoRA or a 4-bit base."""

import importlib
from pathlib import Path
from typing import Any

import torch
from torch import nn

from drawbar._errors import InputError, in_one_line

BLOCKSIZE = 64  # transformers has no option for it


def meta_model(name: str, dtype: torch.dtype | None, lora_rank: int, is_4_bit: bool) -> Any:
    """Without a `dtype` it has that of its config, as after `from_pretrained`."""
    import transformers

    if name.startswith((".", "/")) and not Path(name).exists():
        raise InputError(f"{name}: there is no such folder")
    try:
        config = transformers.AutoConfig.from_pretrained(name, trust_remote_code=False)
    except (OSError, ValueError) as error:
        raise InputError(f"{name}: cannot read a model's config.json there: {str(error).splitlines()[0]}") from None
    named = (getattr(transformers, kind, None) for kind in config.architectures or ())
    kind: Any = next(filter(None, named), None)
    options = {"dtype": dtype or getattr(config, "dtype", None) or torch.float32}
    try:
        with torch.device("meta"):
            model = (
                kind._from_config(config, **options)
                if kind
                else transformers.AutoModelForCausalLM.from_config(config, **options)
            )
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(
            f"{name}: transformers cannot build this model: {in_one_line(error).splitlines()[0]}"
        ) from None
    if is_4_bit:
        _quantize(model)
    if not lora_rank:
        return model
    import peft

    return peft.get_peft_model(model, peft.LoraConfig(r=lora_rank, target_modules="all-linear"), low_cpu_mem_usage=True)


def batch_for(model: Any, tokens: int, samples: int) -> dict[str, torch.Tensor] | None:
    """Returns full rows, which take the most. Returns None for a model that does not read tokens."""
    if getattr(model, "main_input_name", None) != "input_ids":
        return None
    rows = torch.ones(samples, tokens, dtype=torch.int64)
    predicts_tokens = model.get_output_embeddings() is not None
    return {"input_ids": rows} | ({"labels": rows} if predicts_tokens else {})


def _quantize(model: Any) -> None:
    """Gives each linear layer but the head the shapes that bitsandbytes would."""
    bits = importlib.import_module("bitsandbytes")
    kept = {*(model._keep_in_fp32_modules or ())}
    for name, layer in list(model.named_modules()):
        if kept.intersection(name.split(".")):
            continue
        if layer is model.get_output_embeddings() or not (type(layer) is nn.Linear or type(layer).__name__ == "Conv1D"):
            continue
        shape = layer.weight.shape if type(layer) is nn.Linear else layer.weight.T.shape
        absmax = torch.empty(-(-shape.numel() // BLOCKSIZE), device="meta")
        code = bits.functional.get_4bit_type("nf4", device="cpu")
        state = bits.functional.QuantState(absmax, shape, code, BLOCKSIZE, "nf4", layer.weight.dtype)
        packed = torch.empty(-(-shape.numel() // 2), 1, dtype=torch.uint8, device="meta")
        quantized = bits.nn.Linear4bit(shape[1], shape[0], False, layer.weight.dtype, device="meta")
        quantized.weight = bits.nn.Params4bit(packed, quant_state=state, bnb_quantized=True)
        quantized.bias = layer.bias
        model.set_submodule(name, quantized)
    model.is_loaded_in_4bit = True
