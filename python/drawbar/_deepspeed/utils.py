"""The small helpers of deepspeed.utils and its like."""

import logging
import operator
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils import _pytree as pytree

from drawbar._deepspeed.accelerator import get_accelerator
from drawbar._log import deepspeed_logger as logger

logger.addHandler(logging.StreamHandler())
logger.setLevel(logging.WARNING)
logger.propagate = False


def recursive_getattr(model: Any, module_name: str) -> Any:
    return operator.attrgetter(module_name)(model)


def recursive_setattr(model: Any, module_name: str, module: Any) -> None:
    parent, _, name = module_name.rpartition(".")
    setattr(recursive_getattr(model, parent) if parent else model, name, module)


def zero_wrapper_for_fp_tensor_constructor(
    fn: Callable[..., Tensor], target_fp_dtype: torch.dtype
) -> Callable[..., Tensor]:
    """transformers replaces this to keep buffers in fp32. Drawbar's zero.Init casts none, so it never calls this."""

    def construct(*args: Any, **kwargs: Any) -> Tensor:
        tensor = fn(*args, **kwargs)
        return tensor.to(target_fp_dtype) if tensor.is_floating_point() else tensor

    return construct


def log_dist(message: str, ranks: Iterable[int] | None = None, level: int = logging.INFO) -> None:
    """Logs on those ranks, or with -1 on all."""
    if not dist.is_initialized() or {-1, dist.get_rank()} & set(ranks or ()):
        logger.log(level, message)


def set_log_level_from_string(level: str) -> None:
    logger.setLevel(level.upper())


def move_to_device(item: Any, device: torch.device | str) -> Any:
    return pytree.tree_map_only(Tensor, lambda one: one.to(device), item)


def see_memory_usage(message: str, force: bool = False) -> None:
    if force and (not dist.is_initialized() or dist.get_rank() == 0):
        now, peak = get_accelerator().memory_allocated(), get_accelerator().max_memory_allocated()
        print(f"{message}: {now / 2**30:.2f} GiB in use, {peak / 2**30:.2f} GiB at most")


def required_torch_version(min_version: object = None, max_version: object = None) -> bool:
    version = torch.__version__
    return bool((not min_version or version >= str(min_version)) and (not max_version or version <= str(max_version)))


def clone_tensors_for_torch_save(item: Any, device: torch.device | str = "cpu") -> Any:
    if isinstance(item, Tensor):
        return item.detach().to(device, copy=True)
    if isinstance(item, Mapping):
        return type(item)({key: clone_tensors_for_torch_save(value, device) for key, value in item.items()})  # type: ignore[call-arg]
    if type(item) in (list, tuple):
        return type(item)(clone_tensors_for_torch_save(value, device) for value in item)
    return item
