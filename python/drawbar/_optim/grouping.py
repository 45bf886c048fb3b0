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
from drawbar._optim.param_groups import LiveGroups, PluginOptimizer, PluginState, options_of
from drawbar._optim.stock import UNSUPPORTED, EngineStep, translate


class Grouping:
    def __init__(self, optimizer: torch.optim.Optimizer | None, parameters: list[Any], config: ResolvedKeys) -> None:
        self._optimizer, self._config = optimizer, config
        self._live_keys: list[Iterable[str]] = []
        self._labels: list[dict[str, Any]] = []
        self.foreign: ForeignOptimizer | None = None
        # Each group has its parameters, its optimizer's type, and its options as JSON.
        self.groups: list[tuple[list[Tensor], str, str]] = []

        if optimizer is None:
            given = parameters if parameters and isinstance(parameters[0], dict) else [{"params": parameters}]
            for group in given if config.native.has_optimizer_plugin() else []:
                # As in torch, a group may have keys that its optimizer does not know.
                options = {
                    key: group[key] for key in group if key in UNSUPPORTED or config.native.optimizer_has_option(key)
                }
                self._labels.append({key: group[key] for key in group.keys() - options.keys() - {"params"}})
                self._add(group, "", options)
        elif not isinstance(optimizer, torch.optim.Optimizer):
            raise InputError(f"`optimizer` is a {type(optimizer).__name__}; give a torch.optim.Optimizer")
        elif translations := translate(optimizer):
            for group, translation in zip(optimizer.param_groups, translations, strict=True):
                self._add(group, translation.type, translation.params)
                self._live_keys.append(translation.live_keys)
            optimizer.state.clear()
            if "overflow" in vars(optimizer):
                _C.warn(
                    "an earlier engine has held this optimizer's state, which starts anew; load a checkpoint to keep it"
                )
        else:
            self.foreign = ForeignOptimizer(optimizer)
            for group in optimizer.param_groups:
                reported = _reported_options(group)
                self._add(group, "", reported)
                self._live_keys.append(tuple(reported))
        if self.groups and not any(p.requires_grad for tensors, _, _ in self.groups for p in tensors):
            raise InputError("none of the optimizer's parameters requires a gradient; was their iterator used before?")

    def go_live(
        self, engine: _C.Engine, step: "weakref.WeakMethod[Callable[[], None]]"
    ) -> tuple[torch.optim.Optimizer | None, LiveGroups | None]:
        if not self.groups:
            return None, None
        optimizer = self._optimizer or self._plugin_optimizer(engine)
        keys = self._live_keys or [options_of(engine, number).keys() for number in range(len(optimizer.param_groups))]
        vars(optimizer)["overflow"] = False
        if not self.foreign:
            EngineStep(optimizer, step)
            optimizer.state = PluginState(engine)
            optimizer.register_load_state_dict_pre_hook(_refuse_state)
            optimizer.register_state_dict_pre_hook(_warn_of_partial_state)
        return optimizer, LiveGroups(optimizer, list(keys))

    def _plugin_optimizer(self, engine: _C.Engine) -> torch.optim.Optimizer:
        optimizer = PluginOptimizer(engine)
        is_offloaded = self._config.get("zero_optimization.offload_optimizer") is not None
        give_class_of_plugin(optimizer, self._config.get("optimizer.type"), is_offloaded)
        # The config's own groups come after the program's, and have no labels.
        for group, labels in zip(optimizer.param_groups, self._labels, strict=False):
            group.update(labels)
        return optimizer

    def _add(self, group: dict[str, Any], optimizer_type: str, options: dict[str, Any]) -> None:
        given = [group["params"]] if isinstance(group["params"], Tensor) else group["params"]
        tensors = [one[1] if isinstance(one, tuple) else one for one in given]
        self.groups.append((tensors, optimizer_type, to_json(options, "a parameter group")))


def _reported_options(group: dict[str, Any]) -> dict[str, Any]:
    """Returns the options of a foreign optimizer that the C++ engine reports to the monitors."""
    options = {"lr": group["lr"]} if group.get("lr") is not None else {}
    if isinstance(betas := group.get("betas"), tuple | list) and len(betas) == 2:
        options["betas"] = betas
    return options


def _refuse_state(_: torch.optim.Optimizer, saved: dict[str, Any]) -> None:
    if saved["state"]:
        raise Error("the engine holds this optimizer's state; load it before initialize, or use engine.load_checkpoint")


def _warn_of_partial_state(_: torch.optim.Optimizer) -> None:
    _C.warn("optimizer.state_dict() lacks the state, which the engine holds; use engine.save_checkpoint")
