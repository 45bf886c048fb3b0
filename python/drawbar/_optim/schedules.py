"""Learning-rate schedulers, with DeepSpeed's classes and methods. The scheduler plugins work out the rates."""

import statistics
from typing import Any, ClassVar

import torch
from torch.optim import Optimizer, lr_scheduler

from drawbar._config.resolved import DeepSpeedConfig, ResolvedKeys, resolve_blocks
from drawbar._parallel.distributed import from_all_ranks

_WARMUP = ("warmup_min_lr", "warmup_max_lr", "warmup_num_steps", "warmup_type")


class Schedule:
    """Writes a scheduler plugin's rates into an optimizer's groups. Its subclasses are DeepSpeed's five schedules."""

    PLUGIN: ClassVar[str] = ""
    ARGUMENTS: ClassVar[tuple[str, ...]]  # in their order, between the optimizer and last_batch_iteration

    _blocks: dict[str, Any]  # the config from which a copy loads the plugin again
    _changed_rates: dict[int, float]  # what the program has set, by the group's number

    def __init__(self, optimizer: Optimizer, *args: Any, **kwargs: Any) -> None:
        if not isinstance(optimizer, Optimizer):
            raise TypeError(f"{type(optimizer).__name__} is not an Optimizer")
        names = (*self.ARGUMENTS, "last_batch_iteration")[: len(args)]
        params = dict(**dict(zip(names, args, strict=True)), **kwargs)
        last_batch_iteration = params.pop("last_batch_iteration", -1)
        block = {"type": self.PLUGIN, "params": {key: value for key, value in params.items() if value is not None}}
        self._start(optimizer, resolve_blocks(scheduler=block), last_batch_iteration)

    @staticmethod
    def of_config(optimizer: Optimizer, config: ResolvedKeys) -> "Schedule":
        schedule = object.__new__(SCHEDULES.get(config.get("scheduler.type"), Schedule))
        schedule._start(optimizer, config, -1)
        return schedule

    def __getstate__(self) -> dict[str, Any]:
        return {key: value for key, value in vars(self).items() if key != "_plugin"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        self._plugin = resolve_blocks(**self._blocks).native

    def step(self, last_batch_iteration: int | None = None) -> None:
        self.follow_groups()
        # DeepSpeed's own schedules overwrite a rate that the program has set. The others scale it from then on.
        for number, group in enumerate(self.optimizer.param_groups if not self.PLUGIN else ()):
            if "lr" in group and group["lr"] != self._last_lr[number]:
                self._changed_rates[number] = float(group["lr"])
        self._go_to(self.last_batch_iteration + 1 if last_batch_iteration is None else last_batch_iteration)

    def follow_groups(self) -> None:
        """Puts the groups that the optimizer has gained on the schedule."""
        if added := self.optimizer.param_groups[len(self._first_rates) :]:
            self._first_rates += [(float(group.get("lr") or 0), _betas_in(group)) for group in added]
            self._go_to(self.last_batch_iteration)

    def get_lr(self) -> list[float]:
        return list(self._last_lr)

    get_last_lr = get_lr

    def get_mom(self) -> list[tuple[float, ...]]:
        return [tuple(betas) for _, betas in self._rates()]

    def state_dict(self) -> dict[str, Any]:
        changed = {"changed_rates": dict(self._changed_rates)} if self._changed_rates else {}
        return {"last_batch_iteration": self.last_batch_iteration, **changed}

    def load_state_dict(self, sd: dict[str, Any]) -> None:
        self._changed_rates = dict(sd.get("changed_rates", {}))
        self._go_to(sd["last_batch_iteration"])

    def _start(self, optimizer: Optimizer, config: ResolvedKeys, last_batch_iteration: int) -> None:
        vars(self).update(config.get("scheduler.params"))
        self.optimizer, self._plugin = optimizer, config.native
        self._blocks = {key: config.get(key) for key in ("scheduler", "plugin_paths")}
        self._first_rates = [(float(group.get("lr") or 0), _betas_in(group)) for group in optimizer.param_groups]
        self._changed_rates = {}
        self._go_to(last_batch_iteration)

    def _rates(self) -> list[tuple[float, list[float]]]:
        # The first step has the index -1.
        step, count = self.last_batch_iteration + 2, len(self._first_rates)
        return [
            self._plugin.rates(step, self._changed_rates.get(number, lr), betas, number, count)
            for number, (lr, betas) in enumerate(self._first_rates)
        ]

    def _go_to(self, last_batch_iteration: int) -> None:
        self.last_batch_iteration = last_batch_iteration
        rates = self._rates()
        self._last_lr = [lr for lr, _ in rates]
        for group, (lr, betas), (_, first) in zip(self.optimizer.param_groups, rates, self._first_rates, strict=True):
            if "lr" in group:
                group["lr"] = group["lr"].fill_(lr) if isinstance(group["lr"], torch.Tensor) else lr
            if betas and (betas != first or getattr(self, "cycle_momentum", False)):
                group["betas"] = tuple(betas)


def _betas_in(group: dict[str, Any]) -> list[float]:
    return [float(beta) for beta in group.get("betas", ())]


def scheduler_for(optimizer: Optimizer | None, own: Any, config: DeepSpeedConfig) -> Any:
    """Returns the program's scheduler, which may come as a function of the optimizer, or else the config's."""
    if own is not None:
        return own(optimizer) if callable(own) and not hasattr(own, "step") else own
    if optimizer is None or not config.get("scheduler.type"):
        return None
    if config.native.has_scheduler_plugin():
        return Schedule.of_config(optimizer, config)
    return config.make_torch_class("scheduler", lr_scheduler, optimizer)


def step_scheduler(scheduler: Any, lr_kwargs: dict[str, Any]) -> None:
    if not isinstance(scheduler, lr_scheduler.ReduceLROnPlateau):
        if scheduler is not None:
            scheduler.step(**lr_kwargs)
    elif lr_kwargs:
        # The ranks must come to the same rates.
        scheduler.step(statistics.fmean(from_all_ranks(float(lr_kwargs["metrics"]))))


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
