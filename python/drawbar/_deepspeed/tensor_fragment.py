"""The safe_get and safe_set calls. All ranks make them, the local ones too."""

from collections.abc import Callable, Iterable
from typing import Any

import torch.distributed as dist
from torch import Tensor

from drawbar import _full_values
from drawbar._deepspeed import comm
from drawbar._deepspeed.engine import DeepSpeedEngine
from drawbar._deepspeed.partition import from_shares, share_of
from drawbar._engine import engine_of
from drawbar._errors import InputError
from drawbar._full_values import safe_get_full_fp32_param, safe_get_full_optimizer_state


def safe_get_full_grad(param: Tensor) -> Tensor | None:
    engine = engine_of(param)
    if isinstance(engine, DeepSpeedEngine) and not engine._collect_gradients():
        return None
    return _full_values.safe_get_full_grad(param) if engine else param.grad


def safe_set_full_fp32_param(param: Tensor, value: Tensor) -> None:
    _trainer_of(param)._native.set_master_weight(param, value)


def safe_set_full_grad(param: Tensor, value: Tensor) -> None:
    engine = _trainer_of(param)
    engine._collect_gradients()
    engine._native.set_gradient(param, value)
    engine._show_gradients()


def safe_set_full_optimizer_state(param: Tensor, value: Tensor, optim_state_key: str) -> None:
    engine = _trainer_of(param)
    if not engine._foreign:
        return engine._native.set_optimizer_state(param, optim_state_key, value)
    engine._foreign.state_of(param, optim_state_key)  # raises on all ranks if there is none
    if (own := engine._foreign.optimizer.state.get(param, {}).get(optim_state_key)) is not None:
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


def _trainer_of(param: Tensor) -> DeepSpeedEngine:
    engine = engine_of(param)
    if not isinstance(engine, DeepSpeedEngine) or not engine._trains(param):
        raise InputError("no engine trains this parameter; write to it within zero.GatheredParameters")
    return engine


def _local(whole: Any) -> Tensor | None:
    return None if whole is None else share_of(whole, comm.data_parallel_rank(), comm.data_parallel_world_size())


def _whole(param: Tensor, share: Tensor) -> Tensor:
    group = comm.data_parallel_group()
    if share.numel() != (count := -(-param.numel() // dist.get_world_size(group))):
        raise InputError(f"the local value has {share.numel()} elements; give {count}")
    return from_shares(share, param.shape, group)
