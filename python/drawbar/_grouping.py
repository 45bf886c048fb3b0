"""Turns the program's optimizer, or its `model_parameters`, into the engine's parameter groups."""

import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

from drawbar import _C
from drawbar._config import to_json
from drawbar._errors import Error, InputError
from drawbar._foreign import ForeignOptimizer
from drawbar._param_groups import LiveGroups, PluginOptimizer, options_of
from drawbar._stock import EngineStep, translate


class Grouping:
    def __init__(self, optimizer: torch.optim.Optimizer | None, parameters: list[Any], config: _C.Config) -> None:
        self._optimizer = optimizer
        self._is_scheduled = config.has("scheduler.type")
        self._live_keys: list[Iterable[str]] = []
        self.foreign: ForeignOptimizer | None = None
        # Each group's parameters, its optimizer's type, and its options as JSON.
        self.groups: list[tuple[list[Tensor], str, str]] = []

        if optimizer is None:
            given = parameters if parameters and isinstance(parameters[0], dict) else [{"params": parameters}]
            for group in given if config.has("optimizer") else []:
                # The last two are labels.
                self._add(group, "", {key: group[key] for key in group if key not in ("params", "name", "param_names")})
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
                scheduled = _scheduled_options(group)
                self._add(group, "", scheduled)
                self._live_keys.append(tuple(scheduled))
        if self.groups and not any(p.requires_grad for tensors, _, _ in self.groups for p in tensors):
            raise InputError("none of the optimizer's parameters requires a gradient; was their iterator used before?")

    def go_live(
        self, engine: _C.Engine, step: "weakref.WeakMethod[Callable[[], None]]"
    ) -> tuple[torch.optim.Optimizer | None, LiveGroups | None]:
        if not self.groups:
            return None, None
        optimizer = self._optimizer or PluginOptimizer(engine)
        keys = self._live_keys or [options_of(engine, number).keys() for number in range(len(optimizer.param_groups))]
        vars(optimizer)["overflow"] = False
        if not self.foreign:
            EngineStep(optimizer, step)
            optimizer.register_load_state_dict_pre_hook(_refuse_state)
            optimizer.register_state_dict_pre_hook(_warn_of_partial_state)
        live = LiveGroups(optimizer, list(keys), self._is_scheduled)
        live.show_schedule(engine)
        return optimizer, live

    def _add(self, group: dict[str, Any], optimizer_type: str, options: dict[str, Any]) -> None:
        given = [group["params"]] if isinstance(group["params"], Tensor) else group["params"]
        tensors = [one[1] if isinstance(one, tuple) else one for one in given]
        self.groups.append((tensors, optimizer_type, to_json(options, "a parameter group")))


def _scheduled_options(group: dict[str, Any]) -> dict[str, Any]:
    """Those of a foreign optimizer that the config's scheduler can change."""
    options = {"lr": group["lr"]} if group.get("lr") is not None else {}
    if isinstance(betas := group.get("betas"), tuple | list) and len(betas) == 2:
        options["betas"] = betas
    return options


def _refuse_state(_: torch.optim.Optimizer, saved: dict[str, Any]) -> None:
    if saved["state"]:
        raise Error("the engine holds this optimizer's state; load it before initialize, or use engine.load_checkpoint")


def _warn_of_partial_state(_: torch.optim.Optimizer) -> None:
    _C.warn("optimizer.state_dict() lacks the state, which the engine holds; use engine.save_checkpoint")
