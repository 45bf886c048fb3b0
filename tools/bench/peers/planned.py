"""Trains a model's folder with Trainer under a config, and prints the peak memory."""

import json
import sys
import tempfile
from functools import partial

import torch
import training
from launch import spawn
from transformers import AutoModelForCausalLM, Trainer, TrainingArguments

STEPS = 3


def run(folder: str, config: dict[str, int], tokens: int, rank: int) -> None:
    with tempfile.TemporaryDirectory() as output:
        arguments = TrainingArguments(
            output,
            per_device_train_batch_size=config["train_micro_batch_size_per_gpu"],
            gradient_accumulation_steps=config["gradient_accumulation_steps"],
            max_steps=STEPS,
            save_strategy="no",
            deepspeed=config,
            use_cpu=True,
        )
        model = AutoModelForCausalLM.from_pretrained(folder)
        rows = torch.randint(1, model.config.vocab_size, (STEPS * config["train_batch_size"], tokens))
        Trainer(model, arguments, train_dataset=[{"input_ids": row, "labels": row} for row in rows]).train()
    peak = training.take_peak_mb()
    if rank == 0:
        print("RESULT", json.dumps({"peak_mb": peak}), flush=True)


if __name__ == "__main__":
    spawn(partial(run, sys.argv[1], json.loads(sys.argv[2]), int(sys.argv[3])), int(sys.argv[4]))
