"""Times a model of transformers under PyTorch or DeepSpeed, or under Drawbar if `drawbar as-deepspeed` runs this.

A name from llamas.json may go on with one of the first three, and then with either or both of the others:
  +chat       The batches are padded dialogues.
  +packed     Each batch is the same dialogues in one row.
  +pairs      The batches are padded pairs of sentences, to be classified.
  +lora       Only adapters of rank 8 train.
  +recompute  The model checkpoints its activations.
"""

import itertools
import json
import statistics
from functools import partial
from pathlib import Path
from typing import Any

import dialogues
import torch
import training
from gpt import batch
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForSequenceClassification
from transformers.integrations import HfDeepSpeedConfig


def make_model(sizes: dict[str, Any], name: str, config: dict[str, Any] | None) -> Any:
    # At stage 3, transformers makes the model under zero.Init for as long as this object lives.
    _announcement = config and HfDeepSpeedConfig(config)
    task = AutoModelForSequenceClassification if "+pairs" in name else AutoModelForCausalLM
    model = task.from_config(AutoConfig.for_model(**sizes, use_cache=False))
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
    names = itertools.product(llamas, ["", "+chat", "+packed", "+pairs"], ["", "+lora"], ["", "+recompute"])
    training.main({"".join(parts): workload("".join(parts), llamas[parts[0]]) for parts in names})
