"""DeepSpeed's loaders and its curriculum scheduler."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

from torch.utils.data import DataLoader, DistributedSampler

from drawbar._deepspeed.config import resolve_blocks
from drawbar._errors import InputError


class DeepSpeedDataLoader:
    """Each loop begins a pass. After a whole one, the order is drawn anew."""

    def __init__(self, dataset: Any, data_sampler: Any, num_local_io_workers: int, **options: Any) -> None:
        """The engine's deepspeed_io makes one."""
        self.dataset, self.data_sampler, self.num_local_io_workers = dataset, data_sampler, num_local_io_workers
        self.batch_size: int = options["batch_size"]
        self.post_process_func: Callable[[Any, dict[str, Any]], Any] | None = None
        self._options = options
        self._pass: Iterator[Any] | None = None

    def __len__(self) -> int:
        return len(self._loader())

    def __iter__(self) -> "DeepSpeedDataLoader":
        self._pass = None
        return self

    def __next__(self) -> Any:
        self._pass = self._pass or self._one_pass()
        return next(self._pass)

    def _one_pass(self) -> Iterator[Any]:
        for batch in self._loader():
            yield self.post_process_func(batch, {}) if self.post_process_func else batch
        if isinstance(self.data_sampler, DistributedSampler):
            self.data_sampler.set_epoch(self.data_sampler.epoch + 1)

    def _loader(self) -> DataLoader[Any]:
        return DataLoader(
            self.dataset, sampler=self.data_sampler, num_workers=self.num_local_io_workers, **self._options
        )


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
        plugin = resolve_blocks(curriculum_learning={**config, "enabled": True, "curriculum_type": "seqlen"})
        self._schedule: Callable[[int], int] | None = None if config["schedule_type"] == "custom" else plugin.difficulty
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
