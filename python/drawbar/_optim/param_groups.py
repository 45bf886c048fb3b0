"""Keeps an optimizer's `param_groups` and the engine's options in step, so that any torch scheduler works."""

import json
from collections.abc import Iterable
from typing import Any

import torch

from drawbar import _C
from drawbar._config.source import to_json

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

    def follow(self, engine: _C.Engine) -> None:
        """Lists the parameters that the engine has begun to train, and any further groups of the config's."""
        for number, own in enumerate(engine.group_parameters()):
            if number == len(self.param_groups):
                self.param_groups.append(options_of(engine, number))
            self.param_groups[number]["params"] = own

    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        """The engine's hook has done the step by now."""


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
        self._first: list[Options] = []
        self._seen: list[Options] = []
        self.changes: list[Options] = []  # what the program or a scheduler has set, by group
        self.add_groups(keys)

    def add_groups(self, keys: list[Iterable[str]]) -> None:
        """`keys` has the live options of all groups, of which the last ones may be new."""
        for group, some in list(zip(self._optimizer.param_groups, keys, strict=True))[len(self._first) :]:
            self._first.append(_values_in(group, some))
            self._seen.append(dict(self._first[-1]))
            self.changes.append({})

    def send_changes(self, engine: _C.Engine) -> None:
        for number, (group, seen) in enumerate(zip(self._optimizer.param_groups, self._seen, strict=False)):
            if changed := {key: value for key, value in _values_in(group, seen).items() if value != seen[key]}:
                engine.set_optimizer_options(to_json(changed), number)
                seen.update(changed)
                self.changes[number].update(changed)

    def scheduled(self) -> list[Options]:
        """Returns the options that schedulers drive. `changes` lacks one that a schedule has at its first value."""
        return [{key: seen[key] for key in ("lr", "betas", "momentum") if key in seen} for seen in self._seen]

    def differences_from(self, groups: list[Options]) -> list[Options]:
        """Returns the changes that give this run's groups these options, as far as they have them."""
        return [
            {key: value for key, value in _values_in(group, first).items() if value not in (None, first[key])}
            for group, first in zip(groups, self._first, strict=True)
        ]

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
