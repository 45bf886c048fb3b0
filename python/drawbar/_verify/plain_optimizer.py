"""Rank 0's copy of the optimizer: torch's own class, on whole fp32 weights and with its own state."""

import copy
import inspect
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor, optim

from drawbar._verify.plain_model import Tensors

Options = dict[str, Any]

_ADAMS = {"adam", "adamw", "fused_adam", "cpu_adam", "torch_adam", "torch_adamw"}
_OTHERS = {"sgd": optim.SGD, "adagrad": optim.Adagrad, "adafactor": optim.Adafactor}
# An engine has put these into an optimizer that runs in Python.
_ADDED = {"step", "_own_step", "load_state_dict", "state", "train", "eval"}


def class_for(plugin: str, options: Options) -> type[optim.Optimizer] | None:
    """Returns torch's class with the plugin's formula, if there is one."""
    if options.get("stochastic_rounding") or not options.get("bias_correction", True):
        return None
    if plugin.lower() in _ADAMS:
        return optim.AdamW if options.get("adam_w_mode", plugin.lower().endswith("adamw")) else optim.Adam
    return _OTHERS.get(plugin.lower())


class PlainOptimizer:
    """Stands for some groups of the job's optimizer."""

    def __init__(self, optimizer: optim.Optimizer, masters: Tensors, states: dict[str, Options]) -> None:
        self._optimizer, self.masters = optimizer, masters
        for name in filter(states.get, masters):
            optimizer.state[masters[name]].update(states[name])

    @staticmethod
    def of_plugin(kind: Any, options: Options, weights: Tensors, states: dict[str, Options]) -> "PlainOptimizer":
        masters, known = _leaves(weights), inspect.signature(kind).parameters
        return PlainOptimizer(
            kind(masters.values(), **{key: options[key] for key in options.keys() & known}), masters, states
        )

    @staticmethod
    def of_own_class(
        original: optim.Optimizer, names: dict[int, str], weights: Tensors, states: dict[str, Options]
    ) -> "PlainOptimizer":
        masters, optimizer = _leaves(weights), object.__new__(type(original))
        parameters = (p for group in original.param_groups for p in group["params"])
        memo = {id(p): masters.get(names[id(p)], torch.empty(0)) for p in parameters} | {id(original): optimizer}
        for key, value in vars(original).items():
            # The program's hooks would act on the job's own objects.
            if key not in _ADDED:
                vars(optimizer)[key] = type(value)() if key.endswith("_hooks") else copy.deepcopy(value, memo)
        optimizer.state = defaultdict(dict)
        return PlainOptimizer(optimizer, masters, states)

    def step(self, groups: list[Options], weights: Tensors, gradients: Tensors) -> None:
        """Starts from the engine's weights and gradients, so that a rounding error of an earlier step cannot grow."""
        for group, options in zip(self._optimizer.param_groups, groups, strict=True):
            group.update({key: copy.deepcopy(options[key]) for key in group.keys() & options.keys() - {"params"}})
        for name, master in self.masters.items():
            master.data, master.grad = weights[name].clone(), gradients.get(name)
        self._optimizer.step()


def _leaves(weights: Tensors) -> dict[str, Tensor]:
    return {name: torch.nn.Parameter(weight.clone()) for name, weight in weights.items()}
