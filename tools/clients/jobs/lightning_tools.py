"""Checks Lightning's summary and converter at ZeRO-3. Its strategy refuses CPUs, so this calls the engine."""

import deepspeed
import lightning
import torch
from lightning.pytorch.utilities.deepspeed import convert_zero_checkpoint_to_fp32_state_dict
from lightning.pytorch.utilities.model_summary.model_summary_deepspeed import DeepSpeedSummary

WIDTH = 512

torch.manual_seed(0)
model = lightning.LightningModule()
model.layers = torch.nn.Sequential(*(torch.nn.Linear(WIDTH, WIDTH, bias=False) for _ in range(2)))
weights = {name: weight.clone() for name, weight in model.state_dict().items()}
config = {"train_micro_batch_size_per_gpu": 1, "optimizer": {"type": "AdamW"}, "zero_optimization": {"stage": 3}}
engine, *_ = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)

summary = DeepSpeedSummary(model)
assert summary.total_parameters == 2 * WIDTH**2, summary
assert summary.parameters_per_layer == [2 * WIDTH**2 // engine.world_size], summary

engine.save_checkpoint("ranks", tag="checkpoint", client_state={"epoch": 7})
if engine.global_rank == 0:
    converted = convert_zero_checkpoint_to_fp32_state_dict("ranks", "ranks/converted.pt")
    assert converted["epoch"] == 7, converted.keys()
    torch.testing.assert_close(converted["state_dict"], weights, rtol=0, atol=0)
