"""Runs a part of one job of transformers' Trainer, under DeepSpeed or Drawbar's stand-in, and prints all its losses."""

import argparse
import json
from functools import partial
from typing import Any

import torch
import transformers as hf
from launch import spawn

STEPS, BATCH = 12, 12
SIZES = {"vocab_size": 37, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}


class Stop(hf.TrainerCallback):
    def __init__(self, step: int) -> None:
        self.step = step

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        control.should_training_stop |= state.global_step == self.step


def run(args: argparse.Namespace, rank: int) -> None:
    import deepspeed

    deepspeed.init_distributed("gloo")
    torch.manual_seed(0)
    rows = torch.randint(3, SIZES["vocab_size"], (7 * BATCH, 8))
    model = hf.LlamaForCausalLM(hf.LlamaConfig(**SIZES, initializer_range=0.2, tie_word_embeddings=True))
    batch = "train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping"
    config = {
        **dict.fromkeys(batch, "auto"),
        "zero_optimization": {"stage": args.stage, "stage3_param_persistence_threshold": 0, "reduce_bucket_size": 5000},
        "checkpoint": {"load_universal": args.resume is not None},
    }
    arguments = hf.TrainingArguments(
        args.out,
        deepspeed=config,
        use_cpu=not hasattr(deepspeed, "__drawbar_version__"),
        per_device_train_batch_size=2,
        gradient_accumulation_steps=BATCH // 2 // args.ranks,
        **{"max_steps": STEPS, "save_steps": 4, "logging_steps": 1, "report_to": "none", "disable_tqdm": True},
        **{"learning_rate": 0.01, "weight_decay": 0.1, "warmup_steps": 3},
    )
    samples = [{"input_ids": row, "labels": row} for row in rows]
    trainer = hf.Trainer(model, arguments, train_dataset=samples, callbacks=[Stop(args.stop)])
    trainer.train(resume_from_checkpoint=args.resume)
    if rank == 0:
        print("RESULT", json.dumps([entry["loss"] for entry in trainer.state.log_history if "loss" in entry]))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("out")
    for name in "ranks", "stage", "stop":
        parser.add_argument(name, type=int)
    parser.add_argument("resume", nargs="?")
    given = parser.parse_args()
    spawn(partial(run, given), given.ranks)
