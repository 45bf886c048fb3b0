"""Reads and writes a parameter's master weight, gradient and optimizer state, at any stage.

All ranks make the same calls, also the local ones, which work on this rank's share of the elements.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch.distributed as dist
from torch import Tensor

from drawbar._engine.engine import Engine
from drawbar._engine.registry import engine_of
from drawbar._errors import InputError
from drawbar._mesh.cuts import own_part, whole_shape
from drawbar._parallel.distributed import latest_data_parallel_group
from drawbar._zero.shares import from_shares, share_of


def safe_get_full_fp32_param(param: Tensor) -> Tensor | None:
    """Returns a copy of the fp32 master weight, or None if no engine trains the parameter."""
    engine = engine_of(param)
    return engine._native.master_weight(engine._name_of(param)) if engine and engine._trains(param) else None


def safe_get_full_grad(param: Tensor) -> Tensor | None:
    """Returns this step's gradient so far, averaged over the ranks and not yet clipped, or None if there is none."""
    if not (engine := engine_of(param)):
        return param.grad
    return engine._native.gradient(engine._name_of(param)) if engine._native.has_gradient(param) else None


def safe_get_full_optimizer_state(param: Tensor, optim_state_key: str) -> Any:
    """Returns a copy of one entry of the optimizer's state, such as "exp_avg"."""
    engine = engine_of(param)
    if not engine or not engine._trains(param):
        return None
    if engine._foreign:
        return engine._foreign.state_of(param, optim_state_key)
    return engine._native.optimizer_state(engine._name_of(param), optim_state_key)


def safe_set_full_fp32_param(param: Tensor, value: Tensor) -> None:
    _trainer_of(param)._native.set_master_weight(param, own_part(param, value))


def safe_set_full_grad(param: Tensor, value: Tensor) -> None:
    _trainer_of(param)._native.set_gradient(param, own_part(param, value))


def safe_set_full_optimizer_state(param: Tensor, value: Tensor, optim_state_key: str) -> None:
    engine = _trainer_of(param)
    if not engine._foreign:
        slot = engine._native.optimizer_slots(param).get(optim_state_key, value)
        values = value if slot.numel() == value.numel() else own_part(param, value)
        return engine._native.set_optimizer_state(param, optim_state_key, values)
    engine._foreign.state_of(param, optim_state_key)  # raises on all ranks if there is none
    if (own := engine._foreign.own_state_of(param).get(optim_state_key)) is not None:
        own.copy_(value.reshape(own.shape))


def safe_update_full_grad_vectorized(
    param_list: Iterable[Tensor], update_func: Callable[[Tensor, Tensor], Tensor]
) -> None:
    for param in param_list:
        if (gradient := safe_get_full_grad(param)) is not None:
            safe_set_full_grad(param, update_func(gradient, param))


def safe_get_local_fp32_param(param: Tensor) -> Tensor | None:
    return _local(safe_get_full_fp32_param(param))


def safe_get_local_grad(param: Tensor) -> Tensor | None:
    return _local(safe_get_full_grad(param))


def safe_get_local_optimizer_state(param: Tensor, optim_state_key: str) -> Tensor | None:
    return _local(safe_get_full_optimizer_state(param, optim_state_key))


def safe_set_local_fp32_param(param: Tensor, value: Tensor) -> None:
    safe_set_full_fp32_param(param, _whole(param, value))


def safe_set_local_grad(param: Tensor, value: Tensor) -> None:
    safe_set_full_grad(param, _whole(param, value))


def safe_set_local_optimizer_state(param: Tensor, value: Tensor, optim_state_key: str) -> None:
    safe_set_full_optimizer_state(param, _whole(param, value), optim_state_key)


def _trainer_of(param: Tensor) -> Engine:
    engine = engine_of(param)
    if not engine or not engine._trains(param):
        raise InputError("no engine trains this parameter; write to it within zero.GatheredParameters")
    return engine


def _local(whole: Any) -> Tensor | None:
    group = latest_data_parallel_group()
    return None if whole is None else share_of(whole, dist.get_rank(group), dist.get_world_size(group))


def _whole(param: Tensor, share: Tensor) -> Tensor:
    group = latest_data_parallel_group()
    if share.numel() != (count := -(-whole_shape(param).numel() // dist.get_world_size(group))):
        raise InputError(f"the local value has {share.numel()} elements; give {count}")
    return from_shares(share, whole_shape(param), group)
