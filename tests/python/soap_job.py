"""Feeds SOAP gradients whose sum over the ranks is exact. As a program, it saves six steps into a folder."""

import sys

import torch
import torch.distributed as dist
from support import config_for
from torch import nn

import drawbar

# Rotated on both sides, on one, and on none; a batch of matrices, a convolution, and tensors that are only vectors.
SHAPES = [(12, 12), (14, 9), (5, 31), (40, 6), (25, 26), (3, 6, 7), (8, 2, 2, 3), (17,), (1, 9), ()]
OPTIONS = {"lr": 0.02, "betas": [0.8, 0.75], "eps": 1e-3, "weight_decay": 0.3}
OPTIONS |= {"precondition_frequency": 3, "max_precond_dim": 24}


def sixty_fourths(seed):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randint(-64, 65, shape, generator=generator) / 64 for shape in SHAPES]


def first_weights():
    return sixty_fourths(0)


def gradients_at(step):
    return sixty_fourths(step + 1)


class Term(nn.Module):
    def __init__(self, weight):
        super().__init__()
        self.weight = nn.Parameter(weight)

    def forward(self, gradient):
        return (self.weight * gradient).sum()


class Terms(nn.Module):
    def __init__(self):
        super().__init__()
        self.terms = nn.ModuleList(map(Term, first_weights()))

    def forward(self, gradients):
        return sum(term(gradient) for term, gradient in zip(self.terms, gradients, strict=True))


def start_soap(stage):
    config = config_for(stage, optimizer={"type": "SOAP", "params": OPTIONS}, gradient_allreduce_op="sum")
    config["zero_optimization"]["reduce_bucket_size"] = 100
    return drawbar.initialize(model=Terms(), config=config)[0]


def take_steps(engine, last):
    share = 0.25 if dist.get_rank() else 1 - 0.25 * (dist.get_world_size() - 1)
    while engine.global_steps < last:
        engine.backward(engine([share * gradient for gradient in gradients_at(engine.global_steps)]))
        engine.step()


if __name__ == "__main__":
    engine = start_soap(3)
    take_steps(engine, 6)
    engine.save_checkpoint(sys.argv[1])
