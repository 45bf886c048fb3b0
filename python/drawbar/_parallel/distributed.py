"""Makes or adopts torch.distributed's default group, and tells the engine this rank's place in it."""

import atexit
import os
import secrets
import weakref
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from drawbar import _C
from drawbar._errors import InputError
from drawbar._parallel import c10d  # noqa: F401

Value = TypeVar("Value")
_adopted_group: Callable[[], object] = type(None)
_latest_mpu: Any = None


def device_type() -> str:
    """Returns "cpu" or "cuda", as DeepSpeed's variable DS_ACCELERATOR or else the machine says."""
    return os.environ.get("DS_ACCELERATOR") or ("cuda" if torch.cuda.device_count() > 0 else "cpu")


def current_device() -> torch.device:
    return torch.device("cpu") if device_type() == "cpu" else torch.device("cuda", torch.cuda.current_device())


def random_states() -> list[torch.Tensor]:
    """Returns the states of the default generators: the CPU's, and this rank's GPU's."""
    return [torch.get_rng_state(), *([torch.cuda.get_rng_state()] if device_type() == "cuda" else [])]


def set_random_states(states: list[torch.Tensor]) -> None:
    torch.set_rng_state(states[0])
    for state in states[1:]:
        torch.cuda.set_rng_state(state)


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
    """Makes torch's default process group from the launcher's variables, unless there is one. All ranks call."""
    global _adopted_group
    if dist_init_required is False and not dist.is_initialized():
        raise InputError("dist_init_required is False, but torch.distributed has no default group; leave it out")
    if device_type() == "cpu" and dist_backend in (None, "ccl", "nccl"):
        dist_backend = "gloo"
    if not dist.is_initialized() and world_size > 0:
        dist.init_process_group(dist_backend, init_method, timeout, world_size, rank)
    if not dist.is_initialized():
        _make_default_group(dist_backend, distributed_port, timeout, init_method)
    elif "nccl" in dist.get_backend() and "LOCAL_RANK" in os.environ:
        torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % torch.cuda.device_count())
    if _adopted_group() is not dist.group.WORLD:
        _place_this_rank()
        _adopted_group = weakref.ref(dist.group.WORLD)
    # Scripts read these, also under mpirun and srun.
    if _C.is_launched():
        for name, value in ("RANK", _C.rank()), ("LOCAL_RANK", _C.local_rank()), ("WORLD_SIZE", _C.world_size()):
            os.environ.setdefault(name, str(value))


def from_all_ranks(value: Value, group: Any = None) -> list[Value]:
    values = [value] * dist.get_world_size(group)
    dist.all_gather_object(values, value, group)
    return values


def layout_of(mpu: Any) -> _C.ModelParallel:
    """Returns the tensor-parallel groups of Megatron's `mpu`. All ranks call."""
    init_distributed()
    if mpu is None:
        return _C.ModelParallel()
    if hasattr(mpu, "get_pipeline_model_parallel_world_size") and mpu.get_pipeline_model_parallel_world_size() > 1:
        raise InputError("the mpu has pipeline stages, which Drawbar lacks; use ZeRO-3 in their place")
    groups = set(from_all_ranks(tuple(dist.get_process_group_ranks(tensor_parallel_group(mpu)))))
    return _C.ModelParallel([list(ranks) for ranks in sorted(groups)])


def tensor_parallel_group(mpu: Any) -> Any:
    return (getattr(mpu, "get_tensor_model_parallel_group", None) or mpu.get_model_parallel_group)()


def data_parallel_group(mpu: Any) -> Any:
    return mpu.get_data_parallel_group() if mpu else dist.group.WORLD


def use_mpu(mpu: Any) -> None:
    global _latest_mpu
    _latest_mpu = mpu


def latest_data_parallel_group() -> Any:
    """Returns the group of the engine that was made last, for DeepSpeed's calls that name no engine."""
    return data_parallel_group(_latest_mpu)


def _make_default_group(backend: str | None, port: int, timeout: timedelta | None, init_method: str | None) -> None:
    if _C.gpu_count() > 0:
        torch.cuda.set_device(_C.local_rank() % _C.gpu_count())
    # NCCL refuses two ranks on one GPU.
    backend = backend or ("cpu:gloo,cuda:nccl" if _C.has_own_gpu() else "gloo")
    place: dict[str, Any] = {"rank": _C.rank(), "world_size": _C.world_size(), "timeout": timeout}
    if not _C.is_launched() or _C.world_size() == 1:
        dist.init_process_group(backend, store=dist.HashStore(), **place)
    elif init_method or "MASTER_ADDR" in os.environ or _C.local_world_size() == _C.world_size():
        os.environ.setdefault("MASTER_ADDR", "127.0.0.1")
        os.environ.setdefault("MASTER_PORT", str(port))
        dist.init_process_group(backend, init_method, **place)
    else:
        raise InputError("the ranks are on several hosts, and do not know where to meet; set MASTER_ADDR to the first")
    atexit.register(_leave_default_group, os.getpid())


def _leave_default_group(process: int) -> None:
    if dist.is_initialized() and os.getpid() == process:
        dist.destroy_process_group()


def _place_this_rank() -> None:
    # Ranks can share memory if they have one kernel, one user and one network namespace.
    host = Path("/proc/sys/kernel/random/boot_id").read_text(), os.geteuid(), os.readlink("/proc/self/ns/net")
    hosts, jobs = zip(*from_all_ranks((host, secrets.token_hex(8))), strict=True)
    rank = dist.get_rank()
    _C.set_placement(rank, len(hosts), hosts[:rank].count(host), hosts.count(host), jobs[0])
