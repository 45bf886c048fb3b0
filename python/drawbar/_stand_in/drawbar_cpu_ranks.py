"""Lets a script that was written for GPUs run on CPU ranks, under Accelerate and transformers' Trainer.

Without a GPU, Accelerate counts one process unless it is told `cpu=True`, and then it leaves DeepSpeed out. Trainer
refuses bf16 and tf32.
"""

import functools
import sys
from typing import Any


def _has_only_cpus() -> bool:
    return not sys.modules["torch"].accelerator.is_available()


def adapt_accelerate(state: Any) -> None:
    initialize, prepare_backend = state.PartialState.__init__, state.PartialState._prepare_backend

    @functools.wraps(initialize)
    def without_nccl(self: Any, *args: Any, **kwargs: Any) -> None:
        if kwargs.get("backend") == "nccl" and _has_only_cpus():
            del kwargs["backend"]
        initialize(self, *args, **kwargs)

    @functools.wraps(prepare_backend)
    def with_cpu_ranks(self: Any, cpu: bool = False, sagemaker_dp: bool = False, backend: str | None = None) -> Any:
        found = prepare_backend(self, cpu, sagemaker_dp, backend)
        if found[1] != state.DistributedType.NO or not _has_only_cpus():
            return found
        return prepare_backend(self, True, sagemaker_dp, backend or "gloo")

    state.PartialState.__init__, state.PartialState._prepare_backend = without_nccl, with_cpu_ranks


def adapt_training_arguments(arguments: Any) -> None:
    for name in "is_torch_bf16_gpu_available", "is_torch_tf32_available":
        if is_available := getattr(arguments, name, None):
            setattr(arguments, name, lambda usual=is_available: usual() or _has_only_cpus())
