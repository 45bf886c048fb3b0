"""Times the GPT of `drawbar train` under PyTorch or DeepSpeed."""

from functools import partial

import torch
import training
from gpt import GPT, WORKLOADS, batch


def make_model(sizes: list[int], _config: object) -> GPT:
    return GPT(*sizes)


def make_batch(context: int, first: int, count: int) -> training.Batch:
    tokens, targets = batch(training.text(), first, count, context)
    return {"tokens": tokens, "targets": targets}


def loss(model: GPT, inputs: training.Batch) -> torch.Tensor:
    return model(**inputs)


if __name__ == "__main__":
    training.main(
        {
            name: training.Workload(
                partial(make_model, sizes),
                partial(make_batch, sizes[3]),
                loss,
                global_batch,
                rate=1e-3,
                warm_up_steps=3,
            )
            for name, (*sizes, global_batch) in WORKLOADS.items()
        }
    )
