"""Optimizer classes with one fault each, for `drawbar conform` to find."""

import itertools
from typing import Annotated

import torch


class Sound(torch.optim.Optimizer):
    couples_tensors = False

    def __init__(self, params, lr=0.01, root: Annotated[float, "(0, 1]"] = 1.0):
        super().__init__(params, {"lr": lr, "root": root})
        self.first_rate, self.calls = lr, 0

    @torch.no_grad()
    def step(self):
        self.calls += 1
        for group in self.param_groups:
            for p in (p for p in group["params"] if p.grad is not None):
                velocity = self.state[p].setdefault("velocity", torch.zeros_like(p)).mul_(0.5).add_(p.grad)
                p -= self.rate(group, p) * velocity

    def rate(self, group, p):
        return group["lr"]


def wrong(rate, **members):
    return type("Wrong", (Sound,), {"rate": rate, **members})


def all_gradients(group):
    return torch.cat([p.grad.flatten() for p in group["params"] if p.grad is not None])


class UnguardedOption(Sound):
    def __init__(self, params, lr=0.01, root: Annotated[float, "[0, 1]"] = 1.0):
        super().__init__(params, lr, root)

    def rate(self, group, p):
        return group["lr"] / group["root"]


ALL_CALLS = itertools.count(1)
Raises = wrong(lambda self, group, p: group["learning_rate"])
DividesByZero = wrong(lambda self, group, p: group["lr"] / p.grad.norm())
NeedsDimensions = wrong(lambda self, group, p: group["lr"] / len(p))
Overflows = wrong(lambda self, group, p: group["lr"] * 2.0**self.calls / 2.0**self.calls)
CountsInModule = wrong(lambda self, group, p: group["lr"] / next(ALL_CALLS))
Climbs = wrong(lambda self, group, p: -group["lr"])
FixedRate = wrong(lambda self, group, p: self.first_rate)
ClipsWhenLarge = wrong(lambda self, group, p: group["lr"] / max(1, all_gradients(group).norm().item() / 300))
ReadsTheRanks = wrong(
    lambda self, group, p: group["lr"] / (1 + (torch.distributed.is_initialized() and torch.distributed.get_rank()))
)
CountsInInstance = wrong(lambda self, group, p: group["lr"] / self.calls**0.5)
# This one is right: it draws random numbers, and says that this couples its tensors.
Noisy = wrong(lambda self, group, p: group["lr"] * torch.rand(()), couples_tensors=True)
