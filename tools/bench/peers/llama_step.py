"""Times transformers' Llama under PyTorch or DeepSpeed, or under Drawbar if `drawbar as-deepspeed` runs this.

A name from llamas.json may end in:
  +lora    Only adapters of rank 8 train.
  +chat    The batches are padded dialogues.
  +packed  Each batch is the same dialogues in one row.
"""

import json
import statistics
from functools import partial
from pathlib import Path
from typing import Any

import dialogues
import torch
import training
from gpt import batch
from transformers import AutoModelForCausalLM, LlamaConfig
from transformers.integrations import HfDeepSpeedConfig


def make_model(sizes: dict[str, int], has_adapters: bool, config: dict[str, Any] | None) -> Any:
    # At stage 3, transformers makes the model under zero.Init for as long as this object lives.
    _announcement = config and HfDeepSpeedConfig(config)
    model = AutoModelForCausalLM.from_config(LlamaConfig(**sizes, use_cache=False))
    if not has_adapters:
        return model
    import peft

    return peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules="all-linear"))


def full_batch(context: int, first: int, count: int) -> training.Batch:
    tokens, _ = batch(training.text(), first, count, context)
    return {"input_ids": tokens, "labels": tokens}


def loss(model: Any, inputs: training.Batch) -> torch.Tensor:
    return model(**inputs).loss


def variants(llama: dict[str, Any]) -> dict[str, training.Workload]:
    sizes = llama["config"]
    make, batches = partial(make_model, sizes, False), partial(full_batch, llama["context"])
    full = training.Workload(make, batches, loss, llama["batch"], rate=1e-4, warm_up_steps=2)
    # Steps on dialogues differ in size, so the figure is their mean and not their median.
    chat = full._replace(batch=dialogues.GLOBAL_BATCH, typical=statistics.fmean)
    return {
        "": full,
        "+lora": full._replace(make_model=partial(make_model, sizes, True)),
        "+chat": chat._replace(make_batch=partial(dialogues.padded, sizes["vocab_size"]), describe=dialogues.shares),
        "+packed": chat._replace(make_batch=partial(dialogues.packed, sizes["vocab_size"])),
    }


if __name__ == "__main__":
    llamas = json.loads(Path(__file__).with_name("llamas.json").read_text())
    training.main({name + end: workload for name in llamas for end, workload in variants(llamas[name]).items()})
