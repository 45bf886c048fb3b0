"""Keeps an optimizer's `param_groups` and the engine's options in step, so that any torch scheduler works."""

import json
import weakref
from collections import defaultdict
from collections.abc import Iterable
from typing import Any

import torch

from drawbar import _C
from drawbar._config.source import to_json
from drawbar._errors import Error

Options = dict[str, Any]


class PluginOptimizer(torch.optim.Optimizer):
    """Stands for the optimizer that the config names."""

    def __init__(self, engine: _C.Engine) -> None:
        groups = [{"params": own, **options_of(engine, n)} for n, own in enumerate(engine.group_parameters())]
        super().__init__(groups[:1], {})
        # torch would compare each further group with all before it, which the C++ engine has done in linear time.
        self.param_groups += groups[1:]
        # Schedulers look in `defaults` for the keys that they can cycle.
        self.defaults = options_of(engine, 0)

    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        """The engine's hook has done the step by now."""


class PluginState(defaultdict[Any, Any]):
    """This is `optimizer.state` under a plugin. It has each parameter's "step", but not the sharded tensors."""

    def __init__(self, engine: _C.Engine) -> None:
        super().__init__(dict)
        self._engine = weakref.ref(engine)

    def __missing__(self, parameter: Any) -> Any:
        # Once the engine is gone, the optimizer may step by itself, and fills its state as usual.
        if (engine := self._engine()) is None:
            return self.setdefault(parameter, {})
        updates = engine.updates_of(parameter)
        return {"step": torch.tensor(float(updates))} if updates else {}

    def __reduce__(self) -> Any:
        return defaultdict, (dict, dict(self))


def options_of(engine: _C.Engine, group: int) -> Options:
    options = json.loads(engine.optimizer_options(group))
    return {key: tuple(value) if isinstance(value, list) else value for key, value in options.items()}


def _values_in(group: Options, keys: Iterable[str]) -> Options:
    # A scheduler changes a tensor or a list in place, so these are copies.
    values = {key: group[key] for key in keys if key in group}
    return dict(json.loads(to_json(values, "param_groups")))


class LiveGroups:
    def __init__(self, optimizer: torch.optim.Optimizer, keys: list[Iterable[str]]) -> None:
        self._optimizer = optimizer
        self._first = [_values_in(group, some) for group, some in zip(optimizer.param_groups, keys, strict=True)]
        self._seen = [dict(values) for values in self._first]
        self.changes: list[Options] = [{} for _ in keys]  # what the program or a scheduler has set, by group

    def send_changes(self, engine: _C.Engine) -> None:
        if len(self._optimizer.param_groups) != len(self._seen):
            raise Error("the optimizer has other groups than it began with; add them before initialize")
        for number, (group, seen) in enumerate(zip(self._optimizer.param_groups, self._seen, strict=True)):
            if changed := {key: value for key, value in _values_in(group, seen).items() if value != seen[key]}:
                engine.set_optimizer_options(to_json(changed), number)
                seen.update(changed)
                self.changes[number].update(changed)

    def restore(self, engine: _C.Engine, changes: list[Options]) -> None:
        """Applies a checkpoint's changes. An option that the program had not changed stays as this run has it."""
        for number, saved in enumerate(changes):
            undone = {key: self._first[number][key] for key in self.changes[number]}
            engine.set_optimizer_options(to_json(undone | saved), number)
            self._write(number, self._first[number] | saved)
        self.changes = changes

    def _write(self, number: int, options: Options) -> None:
        group = self._optimizer.param_groups[number]
        group.update({key: tuple(value) if isinstance(value, list) else value for key, value in options.items()})
        self._seen[number].update(_values_in(group, options))
