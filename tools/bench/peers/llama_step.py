"""Times a model of transformers under PyTorch or DeepSpeed, or under Drawbar if `drawbar as-deepspeed` runs this.

A name from llamas.json may go on with one of the first four, and then with any of the others, in this order:
  +chat       The batches are padded dialogues.
  +packed     Each batch is the same dialogues in one row.
  +pairs      The batches are padded pairs of sentences, to be classified.
  +long       Each rank has one row of 16,384 tokens.
  +4bit       The base is quantized by bitsandbytes; this needs +lora.
  +lora       Only adapters of rank 8 train.
  +recompute  The model checkpoints its activations.
"""

import itertools
import json
import statistics
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import dialogues
import torch
import torch.distributed as dist
import training
from gpt import batch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSequenceClassification, BitsAndBytesConfig
from transformers.integrations import HfDeepSpeedConfig

LONG_CONTEXT = 16384


def quantized_model(config: Any) -> Any:
    """Loads random weights, which the first run quantizes and saves. DeepSpeed shards them only if stored as floats."""
    folder = training.BUILD / f"bench-models/{config.num_hidden_layers}x{config.hidden_size}-nf4"
    if dist.get_rank() == 0 and not (folder / "model.safetensors").exists():
        with tempfile.TemporaryDirectory() as plain:
            AutoModelForCausalLM.from_config(config).save_pretrained(plain)
            nf4 = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_quant_storage=torch.float32)
            AutoModelForCausalLM.from_pretrained(plain, quantization_config=nf4).save_pretrained(folder)
    dist.barrier()
    return AutoModelForCausalLM.from_pretrained(folder)


def make_model(sizes: dict[str, Any], name: str, config: dict[str, Any] | None) -> Any:
    # At stage 3, transformers makes the model under zero.Init for as long as this object lives.
    _announcement = config and "+4bit" not in name and HfDeepSpeedConfig(config)
    task = AutoModelForSequenceClassification if "+pairs" in name else AutoModelForCausalLM
    build = quantized_model if "+4bit" in name else task.from_config
    model = build(AutoConfig.for_model(**sizes, use_cache=False))
    if "+recompute" in name:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    if "+lora" not in name:
        return model
    import peft

    return peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules="all-linear"))


def full_batch(context: int, first: int, count: int) -> training.Batch:
    tokens, _ = batch(training.text(), first, count, context)
    return {"input_ids": tokens, "labels": tokens}


def loss(model: Any, inputs: training.Batch) -> torch.Tensor:
    return model(**inputs).loss


def workload(name: str, llama: dict[str, Any]) -> training.Workload:
    make, vocabulary = partial(make_model, llama["config"], name), llama["config"]["vocab_size"]
    full = training.Workload(make, partial(full_batch, llama["context"]), loss, llama["batch"], 1e-4, warm_up_steps=2)
    if "+long" in name:
        return full._replace(make_batch=partial(full_batch, LONG_CONTEXT), batch=2, warm_up_steps=1)
    # Steps on padded batches differ in size, so the figure is their mean and not their median.
    uneven = full._replace(typical=statistics.fmean, describe=dialogues.shares)
    if "+pairs" in name:
        return uneven._replace(make_batch=partial(dialogues.pairs, vocabulary))
    chat = uneven._replace(batch=dialogues.GLOBAL_BATCH, make_batch=partial(dialogues.padded, vocabulary))
    if "+packed" in name:
        return chat._replace(make_batch=partial(dialogues.packed, vocabulary), describe=None)
    return chat if "+chat" in name else full


if __name__ == "__main__":
    llamas = json.loads(Path(__file__).with_name("llamas.json").read_text())
    batches, trained = ["", "+chat", "+packed", "+pairs", "+long"], ["", "+lora", "+4bit+lora"]
    names = itertools.product(llamas, batches, trained, ["", "+recompute"])
    training.main({"".join(parts): workload("".join(parts), llamas[parts[0]]) for parts in names})
