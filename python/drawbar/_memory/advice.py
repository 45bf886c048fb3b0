"""Says which settings would help where memory has run out."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch

from drawbar import _C
from drawbar._config.resolved import ResolvedKeys

Method = TypeVar("Method", bound=Callable[..., Any])


def advise_if_out_of_memory(error: BaseException, config: ResolvedKeys, is_in_pass: bool) -> None:
    """Adds the settings that would help to the message. In a forward or backward, activations are the likely cause."""
    is_lack = isinstance(error, torch.OutOfMemoryError | MemoryError) or "DefaultCPUAllocator" in str(error)
    if not is_lack or "drawbar plan" in str(error):
        return
    place = '{"device": "cpu"}' if config.get("device") == "cuda" else '{"device": "nvme", "nvme_path": FOLDER}'
    stage, micro_batch = config.get("zero_optimization.stage", 0), config.get("train_micro_batch_size_per_gpu")
    remedies = {
        'a lower "train_micro_batch_size_per_gpu", with more accumulation steps': is_in_pass and micro_batch > 1,
        '"activation_checkpointing": {"enabled": true}': is_in_pass
        and not config.get("activation_checkpointing.enabled"),
        f'"stage": {max(stage + 1, 2)}': stage < 3 and _C.world_size() > 1,
        f'"offload_optimizer": {place}': not config.get("zero_optimization.offload_optimizer"),
        f'"offload_param": {place}': stage == 3 and not config.get("zero_optimization.offload_param"),
    }
    useful = [remedy for remedy, helps in remedies.items() if helps] or ["shorter samples, more ranks, or LoRA"]
    error.args = (
        f"{error}\nWhat would help, the cheapest first: {'; '.join(useful)}. `drawbar plan` finds a config that fits.",
    )


def advising_on_memory(method: Method) -> Method:
    """Wraps a method of the engine."""

    @functools.wraps(method)
    def advising(engine: Any, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return method(engine, *args, **kwargs)
        except (RuntimeError, MemoryError) as error:
            advise_if_out_of_memory(error, engine._config, method.__name__ in ("forward", "backward"))
            raise

    return advising  # type: ignore[return-value]
