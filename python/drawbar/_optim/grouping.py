"""Turns the program's optimizer, or its `model_parameters`, into the engine's parameter groups."""

import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from drawbar import _C
from drawbar._config.resolved import ResolvedKeys
from drawbar._config.source import to_json
from drawbar._errors import Error, InputError
from drawbar._optim.classes import give_class_of_plugin
from drawbar._optim.foreign import ForeignOptimizer
from drawbar._optim.param_groups import LiveGroups, PluginOptimizer, options_of
from drawbar._optim.plugin_state import hand_state_to, state_of_plugin
from drawbar._optim.stock import UNSUPPORTED, EngineStep, has_plugin, translate


class Grouping:
    def __init__(self, optimizer: torch.optim.Optimizer | None, parameters: list[Any], config: ResolvedKeys) -> None:
        self.optimizer, self._config = optimizer, config
        self._live_keys: list[Iterable[str]] = []
        self._labels: list[dict[str, Any]] = []
        self._sizes: list[int] = []  # of the optimizer's groups, when the engine last followed them
        self.foreign: ForeignOptimizer | None = None
        self.live: LiveGroups | None = None
        # Each group has its parameters, its optimizer's type, and its options as JSON.
        self.groups: list[tuple[list[Tensor], str, str]] = []

        if optimizer is None:
            given = parameters if parameters and isinstance(parameters[0], dict) else [{"params": parameters}]
            for group in given if config.native.has_optimizer_plugin() else []:
                self._add(group)
        elif not isinstance(optimizer, torch.optim.Optimizer):
            raise InputError(f"`optimizer` is a {type(optimizer).__name__}; give a torch.optim.Optimizer")
        else:
            self.foreign = None if has_plugin(optimizer) else ForeignOptimizer(optimizer)
            for group in optimizer.param_groups:
                self._add(group)
        if self.groups and not any(p.requires_grad for p in self.parameters()):
            raise InputError("none of the optimizer's parameters requires a gradient; was their iterator used before?")

    def parameters(self) -> list[Tensor]:
        return [p for tensors, _, _ in self.groups for p in tensors]

    def go_live(self, engine: _C.Engine, step: "weakref.WeakMethod[Callable[[], None]]") -> None:
        if not self.groups:
            return
        optimizer = self.optimizer = self.optimizer or self._plugin_optimizer(engine)
        if self.foreign:
            self.foreign.step_through(step)
        else:
            EngineStep(optimizer, step)
            hand_state_to(engine, optimizer)
        vars(optimizer)["overflow"] = False
        self.live = LiveGroups(optimizer, self._keys(engine))
        self._sizes = [len(group["params"]) for group in optimizer.param_groups]

    def has_changed(self) -> bool:
        groups = self.optimizer.param_groups if self.optimizer else []
        return [len(group["params"]) for group in groups] != self._sizes

    def read_changes(self) -> None:
        """Takes the groups and the parameters that the program has added to its optimizer."""
        groups = self.optimizer.param_groups if self.optimizer else []
        if len(groups) < len(self._sizes) or any(
            len(g["params"]) < n for g, n in zip(groups, self._sizes, strict=False)
        ):
            raise Error("the optimizer has lost a group or a parameter; leave it there, and freeze it instead")
        known = set(self.parameters())
        for number, group in enumerate(groups[: len(self._sizes)]):
            # The config's own groups take their parameters out of the program's.
            self.groups[min(number, len(self.groups) - 1)][0].extend(p for p in group["params"] if p not in known)
        for group in groups[len(self._sizes) :]:
            self._add(group)

    def follow(self, engine: _C.Engine) -> None:
        """Brings the optimizer in line with the engine's new plan."""
        if isinstance(self.optimizer, PluginOptimizer):
            self.optimizer.follow(engine)
        if self.optimizer and self.live:
            self.live.add_groups(self._keys(engine))
            self._sizes = [len(group["params"]) for group in self.optimizer.param_groups]
            if (state := state_of_plugin(self.optimizer)) is not None:
                state.follow(engine)

    def _keys(self, engine: _C.Engine) -> list[Iterable[str]]:
        groups = self.optimizer.param_groups if self.optimizer else []
        return self._live_keys or [options_of(engine, number).keys() for number in range(len(groups))]

    def _plugin_optimizer(self, engine: _C.Engine) -> torch.optim.Optimizer:
        optimizer = PluginOptimizer(engine)
        is_offloaded = self._config.get("zero_optimization.offload_optimizer") is not None
        give_class_of_plugin(optimizer, self._config.get("optimizer.type"), is_offloaded)
        # The config's own groups come after the program's, and have no labels.
        for group, labels in zip(optimizer.param_groups, self._labels, strict=False):
            group.update(labels)
        return optimizer

    def _add(self, group: dict[str, Any]) -> None:
        optimizer_type = ""
        if self.foreign:
            options = _reported_options(group)
            self._live_keys.append(tuple(options))
        elif self.optimizer and not isinstance(self.optimizer, PluginOptimizer):
            optimizer_type, options, live_keys = translate(self.optimizer, group)
            self._live_keys.append(live_keys)
        else:
            # As in torch, a group may have keys that its optimizer does not know.
            has_option = self._config.native.optimizer_has_option
            options = {key: group[key] for key in group if key in UNSUPPORTED or has_option(key)}
            options = {key: value for key, value in options.items() if value is not None}
            self._labels.append({key: group[key] for key in group.keys() - options.keys() - {"params"}})
        given = [group["params"]] if isinstance(group["params"], Tensor) else group["params"]
        tensors = [one[1] if isinstance(one, tuple) else one for one in given]
        self.groups.append((tensors, optimizer_type, to_json(options, "a parameter group")))


def _reported_options(group: dict[str, Any]) -> dict[str, Any]:
    """Returns the options of a foreign optimizer that the C++ engine reports to the monitors."""
    options = {"lr": group["lr"]} if group.get("lr") is not None else {}
    if isinstance(betas := group.get("betas"), tuple | list) and len(betas) == 2:
        options["betas"] = betas
    return options
