"""DeepSpeed's learning-rate schedules as classes. The scheduler plugins work out the rates."""

import json
from typing import Any, ClassVar

import torch

from drawbar._deepspeed.config import resolve_blocks

_WARMUP = ("warmup_min_lr", "warmup_max_lr", "warmup_num_steps", "warmup_type")


class Schedule:
    PLUGIN: ClassVar[str]
    ARGUMENTS: ClassVar[tuple[str, ...]]  # in their order, between the optimizer and last_batch_iteration

    def __init__(self, optimizer: torch.optim.Optimizer, *args: Any, **kwargs: Any) -> None:
        if not isinstance(optimizer, torch.optim.Optimizer):
            raise TypeError(f"{type(optimizer).__name__} is not an Optimizer")
        names = (*self.ARGUMENTS, "last_batch_iteration")[: len(args)]
        params = dict(**dict(zip(names, args, strict=True)), **kwargs)
        self.optimizer = optimizer
        self.last_batch_iteration: int = params.pop("last_batch_iteration", -1)
        self._params = {key: value for key, value in params.items() if value is not None}
        self._own_rates = [(float(group["lr"] or 0), _betas_in(group)) for group in optimizer.param_groups]
        self._load_plugin()
        self._write()

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "_plugin"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._load_plugin()

    def step(self, last_batch_iteration: int | None = None) -> None:
        self.last_batch_iteration = (
            self.last_batch_iteration + 1 if last_batch_iteration is None else last_batch_iteration
        )
        self._write()

    def get_lr(self) -> list[float]:
        return [lr for lr, _ in self._rates()]

    get_last_lr = get_lr

    def get_mom(self) -> list[tuple[float, ...]]:
        return [tuple(betas) for _, betas in self._rates()]

    def state_dict(self) -> dict[str, int]:
        return {"last_batch_iteration": self.last_batch_iteration}

    def load_state_dict(self, sd: dict[str, int]) -> None:
        self.step(sd["last_batch_iteration"])

    def _load_plugin(self) -> None:
        self._plugin = resolve_blocks(scheduler={"type": self.PLUGIN, "params": self._params})
        vars(self).update(json.loads(self._plugin.json())["scheduler"]["params"] | vars(self))

    def _rates(self) -> list[tuple[float, list[float]]]:
        # The first step has the index -1.
        step, count = self.last_batch_iteration + 2, len(self._own_rates)
        return [self._plugin.rates(step, *own, number, count) for number, own in enumerate(self._own_rates)]

    def _write(self) -> None:
        for group, (lr, betas) in zip(self.optimizer.param_groups, self._rates(), strict=True):
            group["lr"] = group["lr"].fill_(lr) if isinstance(group["lr"], torch.Tensor) else lr
            if betas and getattr(self, "cycle_momentum", False):
                group["betas"] = tuple(betas)


def _betas_in(group: dict[str, Any]) -> list[float]:
    return [float(beta) for beta in group.get("betas", ())]


class LRRangeTest(Schedule):
    PLUGIN = "lr_range_test"
    ARGUMENTS = tuple(f"lr_range_test_{name}" for name in ("min_lr", "step_size", "step_rate", "staircase"))


class OneCycle(Schedule):
    PLUGIN = "one_cycle"
    ARGUMENTS = (
        *("cycle_min_lr", "cycle_max_lr", "decay_lr_rate", "cycle_first_step_size", "cycle_second_step_size"),
        *("cycle_first_stair_count", "cycle_second_stair_count", "decay_step_size"),
        *("cycle_momentum", "cycle_min_mom", "cycle_max_mom", "decay_mom_rate"),
    )


class WarmupLR(Schedule):
    PLUGIN = "warmup_lr"
    ARGUMENTS: ClassVar[tuple[str, ...]] = _WARMUP


class WarmupDecayLR(WarmupLR):
    PLUGIN = "warmup_decay_lr"
    ARGUMENTS = ("total_num_steps", *_WARMUP)


class WarmupCosineLR(Schedule):
    PLUGIN = "warmup_cosine_lr"
    ARGUMENTS = ("total_num_steps", "warmup_min_ratio", "warmup_num_steps", "cos_min_ratio", "warmup_type")

    def get_lr_ratio(self) -> float:
        return self._plugin.rates(self.last_batch_iteration + 2, 1.0, [], 0, 1)[0]


SCHEDULES = {one.PLUGIN: one for one in (LRRangeTest, OneCycle, WarmupLR, WarmupDecayLR, WarmupCosineLR)}

# The module's constants: WARMUP_LR is a class's name, and WARMUP_MIN_LR a key.
NAMES: dict[str, Any] = {
    **{one.__name__: one for one in SCHEDULES.values()},
    **{plugin.upper(): one.__name__ for plugin, one in SCHEDULES.items()},
    **{key.upper(): key for one in SCHEDULES.values() for key in one.ARGUMENTS},
    "VALID_LR_SCHEDULES": [one.__name__ for one in SCHEDULES.values()],
    "WARMUP_LOG_RATE": "log",
    "WARMUP_LINEAR_RATE": "linear",
}
