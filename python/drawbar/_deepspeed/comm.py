"""deepspeed.comm is torch.distributed, with these few functions of its own. So is deepspeed.utils.groups."""

import os
from datetime import timedelta
from typing import Any

import torch.distributed as dist
from torch import Tensor

from drawbar import _C, _distributed
from drawbar._deepspeed.accelerator import get_accelerator
from drawbar._deepspeed.errors import UsageError

_mpu: Any = None


def init_distributed(
    dist_backend: str | None = None,
    auto_mpi_discovery: bool = True,
    distributed_port: int = 29500,
    verbose: bool = True,
    timeout: timedelta | None = None,
    init_method: str | None = None,
    dist_init_required: bool | None = None,
    config: Any = None,
    rank: int = -1,
    world_size: int = -1,
) -> None:
    if dist_init_required is False and not dist.is_initialized():
        raise UsageError("dist_init_required is False, but torch.distributed has no default group; leave it out")
    if get_accelerator().device_name() == "cpu" and dist_backend in (None, "ccl", "nccl"):
        dist_backend = "gloo"
    if not dist.is_initialized() and world_size > 0:
        dist.init_process_group(dist_backend, init_method, timeout, world_size, rank)
    _distributed.init_distributed(
        dist_backend, distributed_port=distributed_port, timeout=timeout, init_method=init_method
    )
    # Scripts read these, also under mpirun and srun.
    if _C.is_launched():
        for name, value in ("RANK", _C.rank()), ("LOCAL_RANK", _C.local_rank()), ("WORLD_SIZE", _C.world_size()):
            os.environ.setdefault(name, str(value))


def get_local_rank() -> int:
    return _C.local_rank()


def get_world_group() -> Any:
    return dist.group.WORLD


def get_all_ranks_from_group(group: Any = None) -> list[int]:
    return dist.get_process_group_ranks(group)


def all_gather_into_tensor(output_tensor: Tensor, tensor: Tensor, group: Any = None, async_op: bool = False) -> Any:
    """Flat, since Gloo is stricter about shapes than NCCL."""
    return dist.all_gather_into_tensor(output_tensor.view(-1), tensor.reshape(-1), group, async_op)


def use_mpu(mpu: Any) -> None:
    global _mpu
    _mpu = mpu


def data_parallel_group() -> Any:
    return _mpu.get_data_parallel_group() if _mpu else dist.group.WORLD


def data_parallel_rank() -> int:
    return dist.get_rank(data_parallel_group())


def data_parallel_world_size() -> int:
    return dist.get_world_size(data_parallel_group())


def model_parallel_world_size() -> int:
    return dist.get_world_size() // data_parallel_world_size()
