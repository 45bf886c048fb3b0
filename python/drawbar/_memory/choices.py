"""Lists the settings that change a job's memory and not its result, and finds the fastest that fit."""

import copy
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn

from drawbar._errors import InputError, in_one_line
from drawbar._memory.activations import peak_of_a_pass
from drawbar._memory.estimate import MemoryEstimate, estimate_with, process_bytes, resolve_for_estimate

Config = dict[str, Any]
# The share of a budget that an estimate may fill, since it can be some percent too low.
FILLED_SHARE = 0.95

# Rough rates a second, for a CPU and for a GPU. They only put the choices in order.
_FLOPS = 1e11, 2e14
_MEMORY_BYTES = 2e10, 2e12
_LINK_BYTES = 5e9, 5e10
_OFFLOAD_BYTES = {"cpu": 1e10, "nvme": 2e9}


class FailedPass(InputError):
    """The model has raised an error on the batch that was made up for it."""


@dataclass(frozen=True)
class Choice:
    stage: int
    offload_optimizer: str  # "none", "cpu" or "nvme"
    offload_param: str
    recomputes: bool
    micro_batch: int

    def __str__(self) -> str:
        offloads = {"optimizer": self.offload_optimizer, "weights": self.offload_param}
        parts = [f"{what} on {'NVMe' if to == 'nvme' else 'the host'}" for what, to in offloads.items() if to != "none"]
        return ", ".join(
            [f"stage {self.stage}", *parts, *["checkpointing"] * self.recomputes, f"micro-batch {self.micro_batch}"]
        )


@dataclass
class Job:
    model: nn.Module
    config: Config  # the batch keys in it are numbers
    ranks: int
    tokens: int  # in a sample
    make_batch: Callable[[int], Mapping[str, Any] | None]  # takes the number of samples
    nvme_path: str = ""
    loaded_bytes: int = 0  # what each rank holds of the model before the engine shards it

    def __post_init__(self) -> None:
        resolved = resolve_for_estimate(self.config, self.ranks)
        self.is_on_gpu: bool = resolved.get("device") == "cuda"
        self.samples: int = resolved.get("train_batch_size") // self.ranks  # of a rank, in a step
        self.micro_batch: int = resolved.get("train_micro_batch_size_per_gpu")
        self._process = process_bytes(self.model, resolved)
        self.estimate = functools.cache(self._estimate)
        self._peaks: dict[tuple[bool, int], int] = {}

    def choices(
        self, offloads: list[tuple[str, str]], recomputes: list[bool], micro_batches: list[int]
    ) -> list[Choice]:
        """Returns the combinations, the fastest first. Stage 0 is never faster than stage 1, and takes more."""
        every = itertools.product((2, 1, 3), offloads, recomputes, micro_batches)
        found = [Choice(stage, *offload, again, size) for stage, offload, again, size in every]
        found = [choice for choice in found if choice.stage == 3 or choice.offload_param == "none"]
        return sorted(found, key=self.seconds)

    def fitting(self, choices: list[Choice], budget: int) -> Iterator[Choice]:
        """Running the model for its activations takes seconds, so that is left out where the rest is too much."""
        for choice in choices:
            known = self._peaks.items()
            smaller = [
                peak for (again, size), peak in known if again >= choice.recomputes and size <= choice.micro_batch
            ]
            at_least = self._with_peak(choice, max(smaller, default=0))
            if at_least.total <= FILLED_SHARE * budget and self.peak(choice) <= FILLED_SHARE * budget:
                yield choice

    def peak(self, choice: Choice) -> int:
        return max(self.estimate(choice).total, self._process + self.loaded_bytes)

    def config_for(self, choice: Choice) -> Config:
        config = copy.deepcopy(self.config)
        if choice.micro_batch != self.micro_batch:
            config["train_micro_batch_size_per_gpu"] = choice.micro_batch
            config["gradient_accumulation_steps"] = self.samples // choice.micro_batch
        zero = config["zero_optimization"] = config.get("zero_optimization", {}) | {"stage": choice.stage}
        for key in "offload_optimizer", "offload_param":
            block = (zero.pop(key, None) or {}) | {"device": getattr(choice, key)}
            if block["device"] != "none":
                zero[key] = ({"nvme_path": self.nvme_path} if block["device"] == "nvme" else {}) | block
        if choice.stage == 3:
            zero["stage3_gather_16bit_weights_on_model_save"] = True  # without which Trainer saves no model
        if choice.recomputes or "activation_checkpointing" in config:
            config["activation_checkpointing"] = config.get("activation_checkpointing", {}) | {
                "enabled": choice.recomputes
            }
        return config

    def seconds(self, choice: Choice) -> float:
        """Returns roughly how long a step takes."""
        flops, memory, link = (rates[self.is_on_gpu] for rates in (_FLOPS, _MEMORY_BYTES, _LINK_BYTES))
        elements, trained, weight_bytes, gradient_bytes = self._sizes
        micro_batches, others = self.samples // choice.micro_batch, 1 - 1 / self.ranks
        passes = 2 + choice.recomputes
        seconds = 2 * (passes * elements + trained) * self.samples * self.tokens / flops
        seconds += micro_batches * (passes * weight_bytes + 2 * gradient_bytes) / memory
        reductions = 1 if choice.stage == 1 else micro_batches
        gathered = 2 * micro_batches * weight_bytes if choice.stage == 3 else gradient_bytes
        seconds += others * (reductions * gradient_bytes + gathered) / link + (choice.stage == 3) * gathered / memory
        if choice.offload_optimizer != "none":
            seconds += (
                (24 * trained + 2 * reductions * gradient_bytes) / self.ranks / _OFFLOAD_BYTES[choice.offload_optimizer]
            )
        if choice.offload_param != "none":
            seconds += gathered / self.ranks / _OFFLOAD_BYTES[choice.offload_param]
        return seconds

    @functools.cached_property
    def _sizes(self) -> tuple[int, int, int, int]:
        """The elements of all weights and of the trained ones, and the bytes of each."""
        weights = list(self.model.parameters())
        trained = [p for p in weights if p.requires_grad]
        elements = sum(getattr(getattr(p, "quant_state", None), "shape", p.shape).numel() for p in weights)
        return elements, sum(p.numel() for p in trained), sum(p.nbytes for p in weights), sum(p.nbytes for p in trained)

    def _estimate(self, choice: Choice) -> MemoryEstimate:
        if (key := (choice.recomputes, choice.micro_batch)) not in self._peaks:
            batch, config = (
                self.make_batch(choice.micro_batch),
                resolve_for_estimate(self.config_for(choice), self.ranks),
            )
            try:
                self._peaks[key] = 0 if batch is None else peak_of_a_pass(self.model, config, batch)
            except Exception as error:  # it is the model's own code that runs
                raise FailedPass(f"the model does not run on {self.tokens} tokens ({in_one_line(error)})") from error
        return self._with_peak(choice, self._peaks[key])

    def _with_peak(self, choice: Choice, peak: int) -> MemoryEstimate:
        config = resolve_for_estimate(self.config_for(choice), self.ranks)
        return estimate_with(self.model, config, self.ranks, peak, self._process)
