"""Runs transformers' Trainer in FOLDER up to STEPS, from its last checkpoint if there is one, and prints the losses."""

import json
import os
import sys
from pathlib import Path

import torch
import transformers as hf
from support import BATCH, SGD, SGD_ARGUMENTS, Regression, regression_batches, seeded


class Model(Regression):
    def forward(self, x, y):
        return {"loss": super().forward(x, y)}


folder, steps = sys.argv[-2], int(sys.argv[-1])
args = hf.TrainingArguments(
    folder,
    deepspeed={
        "train_micro_batch_size_per_gpu": "auto",
        "gradient_clipping": 0,
        "optimizer": SGD,
        "zero_optimization": {"stage": 3},
    },
    per_device_train_batch_size=BATCH // int(os.environ["WORLD_SIZE"]),
    **{"max_steps": steps, "save_steps": steps, "logging_steps": 1, "lr_scheduler_type": "constant"},
    **{"train_sampling_strategy": "sequential", "report_to": "none", "disable_tqdm": True},
    max_grad_norm=0,
    **SGD_ARGUMENTS,
)
samples = [{"x": x, "y": y} for batch in regression_batches() for x, y in zip(batch["x"], batch["y"], strict=True)]
model = seeded(Model)
trainer = hf.Trainer(model, args, train_dataset=samples)
trainer.train(resume_from_checkpoint=any(Path(folder).glob("checkpoint-*")))
if torch.distributed.get_rank() == 0:
    print(json.dumps([entry["loss"] for entry in trainer.state.log_history if "loss" in entry]))
