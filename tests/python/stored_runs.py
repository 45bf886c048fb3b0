"""The model, data and configs of the checkpoints in tests/fixtures/tags-1 and both-layouts-1.

The release b1b1d08 wrote those on 2 ranks. Each test says what the run had done.
"""

import torch
from torch import nn

SAMPLES = torch.arange(12.0)[:, None].repeat(1, 2) / 12
WARMUP = {"warmup_min_lr": 0.01, "warmup_max_lr": 0.09, "warmup_num_steps": 8, "warmup_type": "linear"}
TAGS_CONFIG = {
    "train_batch_size": 4,
    "gradient_clipping": 0,
    "zero_optimization": {"stage": 3, "stage3_param_persistence_threshold": 0},
    "optimizer": {"type": "AdamW", "params": {"weight_decay": 0.1}},
    "scheduler": {"type": "WarmupLR", "params": WARMUP},
}
BOTH_CONFIG = {
    "train_batch_size": 4,
    "optimizer": {"type": "SGD", "params": {"lr": 0.1}},
    "scheduler": {"type": "StepLR", "params": {"step_size": 2, "gamma": 0.5}},
}


def make_model(first_value=0.5):
    model = nn.Sequential(nn.Linear(2, 2).requires_grad_(False), nn.Linear(2, 1))
    for parameter in model.parameters():
        parameter.data.copy_(torch.linspace(first_value, 1, parameter.numel()).view_as(parameter))
    return model
