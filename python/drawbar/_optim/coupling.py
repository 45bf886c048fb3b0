"""Finds out whether an optimizer updates each tensor by itself, so that its state can be spread over the ranks.

An unknown one is tried on small probe tensors: with all of them at once, and with each half as a rank would have it.
"""

import copy
import warnings
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from drawbar._optim.stock import has_step_hooks

STEPS = 100
MOST_TENSORS = 4
LONGEST_SIDE = 4


def couples_tensors(optimizer: Optimizer) -> bool:
    """True unless the optimizer is known or shown to treat each tensor alone.

    Its attribute `couples_tensors` has the last word.
    """
    if isinstance(given := getattr(optimizer, "couples_tensors", None), bool):
        return given
    if has_step_hooks(optimizer) or type(optimizer).__module__.startswith("torch.optim."):
        return has_step_hooks(optimizer)
    try:
        with warnings.catch_warnings(), torch.random.fork_rng([]):
            warnings.simplefilter("ignore")
            return not _gives_same_result_apart(optimizer)
    except Exception:
        # The optimizer may be bound to the real shapes, or need every gradient.
        return True


def _gives_same_result_apart(optimizer: Optimizer) -> bool:
    trainable = [
        (number, p) for number, group in enumerate(optimizer.param_groups) for p in group["params"] if p.requires_grad
    ]
    # The trial takes one tensor of each group and number of dimensions first.
    kinds = {(number, p.dim()): p for number, p in trainable}
    chosen = list(dict.fromkeys([*kinds.values(), *(p for _, p in trainable)]))[:MOST_TENSORS]
    # A wrapper's state cannot be taken apart by parameter.
    is_wrapper = any(isinstance(member, Optimizer) for member in vars(optimizer).values())
    if len(chosen) < 2 or is_wrapper or set(optimizer.state_dict()) != {"state", "param_groups"}:
        return False
    together = _run(optimizer, chosen, range(len(chosen)))
    apart = _run(optimizer, chosen, range(0, len(chosen), 2)) | _run(optimizer, chosen, range(1, len(chosen), 2))
    return all(
        change.any() and torch.allclose(apart[index][0], change, rtol=1e-5, atol=0) and apart[index][1] == numbers
        for index, (change, numbers) in together.items()
    )


def _run(optimizer: Optimizer, chosen: list[Tensor], owned: range) -> dict[int, tuple[Tensor, dict[str, Any]]]:
    """Returns, for each owned tensor, how far it has moved and the numbers in its group."""
    trial, probes = _small_copy(optimizer)
    first = {p: p.detach().clone() for p in probes.values()}
    tensors = {index: probes[chosen[index]] for index in owned}
    if hasattr(trial, "train"):
        trial.train()
    for step in range(STEPS):
        for index, tensor in tensors.items():
            # The gradients agree in direction, and their sizes differ enough to set off any clipping.
            direction = _noise(tensor, index) + _noise(tensor, MOST_TENSORS * (step + 1) + index) / 2
            tensor.grad = direction * 10.0 ** ((step + 3 * index) % 7 - 3)
        trial.step()
    if any(p.grad is None and not torch.equal(p, values) for p, values in first.items()):
        raise RuntimeError("it changes tensors that have no gradient")
    numbers = {
        p: {key: value for key, value in group.items() if isinstance(value, int | float)}
        for group in trial.param_groups
        for p in group["params"]
    }
    return {index: (tensor.detach() - first[tensor], numbers[tensor]) for index, tensor in tensors.items()}


def _small_copy(optimizer: Optimizer) -> tuple[Optimizer, dict[Tensor, Tensor]]:
    def corner(tensor: Tensor) -> Tensor:
        return tensor.detach()[(slice(LONGEST_SIDE),) * tensor.dim()].to("cpu", copy=True)

    trial = object.__new__(type(optimizer))
    parameters = [p for group in optimizer.param_groups for p in group["params"]]
    probes: dict[Tensor, Tensor] = {p: torch.nn.Parameter(_noise(corner(p), 0)) for p in parameters}
    replaced: dict[int, Any] = {id(optimizer): trial} | {id(p): probe for p, probe in probes.items()}
    for p in parameters:
        state = optimizer.state.get(p, {})
        replaced |= {id(value): corner(value) for value in state.values() if isinstance(value, Tensor)}
    # A scheduler puts a `step` into the instance, which calls the real optimizer.
    members = {name: value for name, value in vars(optimizer).items() if name not in ("step", "train", "eval")}
    vars(trial).update(copy.deepcopy(members, replaced))
    for group in trial.param_groups:
        # A warm-up starts at zero.
        if group.get("lr") == 0:
            group["lr"] = group.get("initial_lr", 1e-3)
    return trial, probes


def _noise(like: Tensor, seed: int) -> Tensor:
    return torch.randn(like.shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float32, device="cpu")
