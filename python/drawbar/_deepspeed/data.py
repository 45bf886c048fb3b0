"""DeepSpeed's repeating loader and its curriculum scheduler."""

from collections.abc import Callable, Iterable
from typing import Any

from drawbar._config.resolved import resolve_blocks
from drawbar._errors import InputError


class RepeatingLoader:
    def __init__(self, loader: Iterable[Any]) -> None:
        self.loader = loader
        self.data_iter = iter(loader)

    def __iter__(self) -> "RepeatingLoader":
        return self

    def __next__(self) -> Any:
        try:
            return next(self.data_iter)
        except StopIteration:
            self.data_iter = iter(self.loader)
            return next(self.data_iter)


class CurriculumScheduler:
    """`config` is a block like "curriculum_learning". A curriculum plugin works out the difficulties."""

    def __init__(self, config: dict[str, Any]) -> None:
        resolved = resolve_blocks(curriculum_learning={**config, "enabled": True, "curriculum_type": "seqlen"})
        is_custom = resolved.get("curriculum_learning.schedule_type") == "custom"
        self._schedule: Callable[[int], int] | None = None if is_custom else resolved.native.difficulty
        self.state = {**config, "current_difficulty": config["min_difficulty"]}

    def get_difficulty(self, global_steps: int) -> int:
        if self._schedule is None:
            raise InputError('the curriculum\'s "schedule_type" is "custom"; call set_custom_get_difficulty first')
        return self._schedule(global_steps)

    def update_difficulty(self, global_steps: int) -> int:
        self.set_current_difficulty(self.get_difficulty(global_steps))
        return self.get_current_difficulty()

    def get_current_difficulty(self) -> int:
        return int(self.state["current_difficulty"])

    def set_current_difficulty(self, difficulty: int) -> None:
        self.state["current_difficulty"] = difficulty

    def set_custom_get_difficulty(self, schedule_function: Callable[[int], int]) -> None:
        self._schedule = schedule_function

    def get_state(self) -> dict[str, Any]:
        return self.state

    def set_state(self, state: dict[str, Any]) -> None:
        self.state = state
