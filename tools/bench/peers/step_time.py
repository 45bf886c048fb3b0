"""Times the GPT of `drawbar train` under PyTorch or DeepSpeed."""

from functools import partial

import torch
import training
from gpt import GPT, WORKLOADS


def make_model(sizes: list[int], _config: object) -> GPT:
    return GPT(*sizes)


def loss(model: GPT, tokens: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
    return model(tokens, targets)


if __name__ == "__main__":
    training.main(
        {
            name: training.Workload(partial(make_model, sizes), loss, sizes[3], batch, rate=1e-3, warm_up_steps=3)
            for name, (*sizes, batch) in WORKLOADS.items()
        }
    )
