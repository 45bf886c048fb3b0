"""The program's side of a curriculum: its own schedules, and the sequence length that its forward gets."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

from torch import nn

from drawbar import _C
from drawbar._config.resolved import ResolvedKeys
from drawbar._errors import InputError

Schedule = Callable[[int], int]


class Curricula:
    def __init__(self, config: ResolvedKeys, model: nn.Module) -> None:
        blocks = dict(config.get("data_efficiency.data_sampling.curriculum_learning.curriculum_metrics", {}))
        if by_step := config.get("curriculum_learning"):
            blocks[by_step["curriculum_type"]] = by_step
        self._schedules: dict[str, Schedule | None] = {
            name: None for name, block in blocks.items() if block["schedule_type"] == "custom"
        }
        arguments = inspect.signature(model.forward).parameters
        self._names_length = "curriculum_seqlen" in arguments
        self._takes_any_keyword = any(one.kind == one.VAR_KEYWORD for one in arguments.values())
        self.is_applied_by_program = False

    def late_bound(self) -> dict[str, Schedule]:
        """Returns functions for the C++ engine, which call the schedules that the program sets later."""
        return {name: functools.partial(self._difficulty, name) for name in self._schedules}

    def set_schedules(self, schedules: Mapping[str, Schedule]) -> None:
        for name in schedules.keys() - self._schedules.keys():
            raise InputError(f'the config has no curriculum "{name}" whose "schedule_type" is "custom"')
        self._schedules.update(schedules)

    def add_length(self, kwargs: dict[str, Any], length: int | None) -> None:
        """Passes the step's sequence length to a forward that can take it, as DeepSpeed does."""
        if length is None or (self.is_applied_by_program and not self._names_length):
            return
        if self._names_length or self._takes_any_keyword:
            kwargs.setdefault("curriculum_seqlen", length)
        if not self._names_length:
            _C.warn("the model names no `curriculum_seqlen`, so cut each batch to engine.curriculum_seqlen()")

    def _difficulty(self, name: str, step: int) -> int:
        if (schedule := self._schedules[name]) is None:
            raise InputError(f'the curriculum "{name}" has no schedule; call set_custom_curriculum_learning_schedule')
        return int(schedule(step))
