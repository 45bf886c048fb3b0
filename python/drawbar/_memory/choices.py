"""Lists the settings that change a job's memory and not its result, and finds the fastest that fit."""

import contextlib
import copy
import functools
import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

from torch import nn

from drawbar._config.source import read_config
from drawbar._errors import InputError, in_one_line
from drawbar._memory.activations import peak_of_a_pass
from drawbar._memory.estimate import MemoryEstimate, estimate_with, process_bytes, resolve_for_estimate
from drawbar._memory.step_time import Choice, StepTime
from drawbar._mesh.mesh import Mesh, Shape

Config = dict[str, Any]
# The share of a budget that an estimate may fill, since it can be some percent too low.
FILLED_SHARE = 0.95


class FailedPass(InputError):
    """The model has raised an error on the batch that was made up for it."""


@dataclass
class Job:
    model: nn.Module
    config: Config  # the batch keys in it are numbers
    ranks: int
    tokens: int  # in a sample
    make_batch: Callable[[int], Mapping[str, Any] | None]  # takes the number of samples
    nvme_path: str = ""
    loaded_bytes: int = 0  # what each rank holds of the model before the engine shards it
    hosts: int = 1

    def __post_init__(self) -> None:
        resolved = resolve_for_estimate(self.config, self.ranks)
        self.is_on_gpu: bool = resolved.get("device") == "cuda"
        self.global_batch: int = resolved.get("train_batch_size")
        self.mesh = Shape.of(read_config(self.config))
        self.shard_size: int = resolved.get("sharding.params.shard_size", 0)
        self.micro_batch: int = resolved.get("train_micro_batch_size_per_gpu")
        self._process = process_bytes(self.model, resolved)
        self.estimate = functools.cache(self._estimate)
        self._peaks: dict[tuple[Shape, bool, int], int] = {}
        self.seconds = StepTime(self.model, self.global_batch, self.tokens, self.ranks, self.hosts, self.is_on_gpu)

    def samples(self, mesh: Shape) -> int:
        """Returns how many samples of a step each rank works on."""
        return self.global_batch * mesh.ranks_per_sample // self.ranks

    def meshes(self) -> list[Shape]:
        """Returns the config's own, or else no mesh and each single way that the model allows."""
        if self.mesh != Shape():
            return [self.mesh]
        found, a_host = [Shape()], self.ranks // self.hosts
        sizes = [size for size in range(2, self.ranks + 1) if self.ranks % size == 0]
        for way, size in itertools.product(Shape._fields, sizes):
            # A link between hosts is too slow for the exchanges of each layer, except those of experts.
            if way == "expert" or a_host % size == 0:
                with contextlib.suppress(InputError):
                    found.append(Mesh(self.model, Shape(**{way: size}), 0).shape)
        return found

    def choices(
        self, offloads: list[tuple[str, str]], recomputes: list[bool], layouts: list[tuple[Shape, int]]
    ) -> list[Choice]:
        """Returns the combinations, the fastest first. A layout is a mesh with a micro-batch.

        Stage 0 is never faster than stage 1, and takes more.
        """
        is_free = not self.shard_size and 1 < self.hosts < self.ranks
        shard_sizes = [0, self.ranks // self.hosts] if is_free else [self.shard_size]
        every = itertools.product((2, 1, 3), offloads, recomputes, layouts, shard_sizes)
        found = [Choice(stage, *to, again, size, mesh, shards) for stage, to, again, (mesh, size), shards in every]
        found = [choice for choice in found if choice.stage == 3 or choice.offload_param == "none"]
        return sorted((one for one in found if one.stage > 1 or one.shard_size == self.shard_size), key=self.seconds)

    def fitting(self, choices: list[Choice], budget: int) -> Iterator[Choice]:
        """Running the model for its activations takes seconds, so that is left out where the rest is too much."""
        for choice in choices:
            known = self._peaks.items()
            smaller = [
                peak
                for (mesh, again, size), peak in known
                if mesh == choice.mesh._replace(expert=1) and again >= choice.recomputes and size <= choice.micro_batch
            ]
            at_least = self._with_peak(choice, max(smaller, default=0))
            if at_least.total <= FILLED_SHARE * budget and self.peak(choice) <= FILLED_SHARE * budget:
                yield choice

    def peak(self, choice: Choice) -> int:
        return max(self.estimate(choice).total, self._process + self.loaded_bytes)

    def config_for(self, choice: Choice) -> Config:
        config = copy.deepcopy(self.config)
        if (choice.micro_batch, choice.mesh) != (self.micro_batch, self.mesh):
            config["train_micro_batch_size_per_gpu"] = choice.micro_batch
            config["gradient_accumulation_steps"] = self.samples(choice.mesh) // choice.micro_batch
            config |= choice.mesh.as_keys() if choice.mesh != self.mesh else {}
        zero = config["zero_optimization"] = config.get("zero_optimization", {}) | {"stage": choice.stage}
        zero |= {"zero_hpz_partition_size": choice.shard_size} if choice.shard_size != self.shard_size else {}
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

    def _estimate(self, choice: Choice) -> MemoryEstimate:
        if (key := (choice.mesh._replace(expert=1), choice.recomputes, choice.micro_batch)) not in self._peaks:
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
