"""deepspeed.comm is torch.distributed, with these few functions of its own. So is deepspeed.utils.groups."""

from typing import Any

import torch.distributed as dist
from torch import Tensor

from drawbar import _C
from drawbar._errors import Error
from drawbar._parallel.distributed import latest_data_parallel_group, latest_mpu


def get_local_rank() -> int:
    return _C.local_rank()


def get_world_group() -> Any:
    return dist.group.WORLD


def get_all_ranks_from_group(group: Any = None) -> list[int]:
    return dist.get_process_group_ranks(group)


def all_gather_into_tensor(output_tensor: Tensor, tensor: Tensor, group: Any = None, async_op: bool = False) -> Any:
    """Flattens the tensors, since Gloo is stricter about shapes than NCCL."""
    return dist.all_gather_into_tensor(output_tensor.view(-1), tensor.reshape(-1), group, async_op)


def data_parallel_rank() -> int:
    return dist.get_rank(latest_data_parallel_group())


def data_parallel_world_size() -> int:
    return dist.get_world_size(latest_data_parallel_group())


def model_parallel_world_size() -> int:
    return dist.get_world_size() // data_parallel_world_size() // int(ask_mpu("get_sequence_parallel_world_size"))


def ask_mpu(method: str) -> Any:
    """Calls a method such as "get_sequence_parallel_rank" on the latest `mpu`. An axis that it lacks has one rank."""
    if hasattr(latest_mpu(), method):
        return getattr(latest_mpu(), method)()
    if method.endswith("_group"):
        raise Error(f"{method} was called, but this job has no such groups; set their size in the config first")
    return int(method.endswith("_size"))
