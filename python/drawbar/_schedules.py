"""The program's own curriculum schedules, which it sets after the engine is made."""

import functools
import json
from collections.abc import Callable, Mapping

from drawbar import _C
from drawbar._errors import InputError

Schedule = Callable[[int], int]


class CustomSchedules:
    def __init__(self, config: _C.Config) -> None:
        by_step = json.loads(config.json("curriculum_learning"))
        sampling = json.loads(config.json("data_efficiency.data_sampling.curriculum_learning.curriculum_metrics"))
        curricula = dict(sampling) if isinstance(sampling, dict) else {}
        if isinstance(by_step, dict):
            curricula[str(by_step.get("curriculum_type"))] = by_step
        self._schedules: dict[str, Schedule | None] = {
            name: None
            for name, keys in curricula.items()
            if isinstance(keys, dict) and str(keys.get("schedule_type")).lower() == "custom"
        }

    def late_bound(self) -> dict[str, Schedule]:
        return {name: functools.partial(self._difficulty, name) for name in self._schedules}

    def set(self, schedules: Mapping[str, Schedule]) -> None:
        for name in schedules.keys() - self._schedules.keys():
            raise InputError(f'the config has no curriculum "{name}" whose "schedule_type" is "custom"')
        self._schedules.update(schedules)

    def _difficulty(self, name: str, step: int) -> int:
        if (schedule := self._schedules[name]) is None:
            raise InputError(f'the curriculum "{name}" has no schedule; call set_custom_curriculum_learning_schedule')
        return int(schedule(step))
