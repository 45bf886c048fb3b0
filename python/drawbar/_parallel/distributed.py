"""Makes or adopts torch.distributed's default group, and tells the engine this rank's place in it."""

import atexit
import os
import weakref
from collections.abc import Callable
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from drawbar import _C
from drawbar._errors import InputError
from drawbar._parallel import c10d
from drawbar._parallel.meeting import Place, meet

Value = TypeVar("Value")
_adopted_group: Callable[[], object] = type(None)
_latest_mpu: Any = None


def device_type() -> str:
    """Returns "cpu" or "cuda", as DeepSpeed's variable DS_ACCELERATOR or else the machine says."""
    return os.environ.get("DS_ACCELERATOR") or ("cuda" if torch.cuda.device_count() > 0 else "cpu")


def refuse_unused_accelerator() -> None:
    """A job that was meant for a GPU must not run on the CPU unasked."""
    if "DS_ACCELERATOR" not in os.environ and torch.accelerator.is_available():
        raise InputError(
            f'torch has found a device of type "{torch.accelerator.current_accelerator()}", and Drawbar trains only on '
            '"cuda" and "cpu"; to use the CPU, set "device" to "cpu" in the config, or DS_ACCELERATOR=cpu'
        )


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
    if not dist.is_initialized() or _adopted_group() is not dist.group.WORLD:
        if dist.is_initialized():
            bound = getattr(dist.group.WORLD, "bound_device_id", None)
            store = dist.distributed_c10d._get_default_store()
            place = _take_place(
                store, dist.get_rank(), dist.get_world_size(), bound.index if bound and bound.type == "cuda" else None
            )
        else:
            meeting = _open_store(distributed_port, timeout, init_method, rank, world_size)
            place = _make_default_group(dist_backend, timeout, *meeting)
        c10d.follow_default_group(place.address, place.job)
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


def latest_mpu() -> Any:
    return _latest_mpu


def latest_data_parallel_group() -> Any:
    """Returns the group of the engine that was made last, for DeepSpeed's calls that name no engine."""
    return data_parallel_group(_latest_mpu)


def _open_store(
    port: int, timeout: timedelta | None, init_method: str | None, rank: int, size: int
) -> tuple[dist.Store, int, int]:
    """Returns where the ranks meet, this rank, and their number. With a `size` of -1 the launcher tells."""
    if size <= 0:
        rank, size = _C.rank(), _C.world_size()
        if not _C.is_launched() or size == 1:
            return dist.HashStore(), rank, size
        if not init_method and "MASTER_ADDR" not in os.environ and _C.local_world_size() < size:
            raise InputError(
                "the ranks are on several hosts, and do not know where to meet; set MASTER_ADDR to the first"
            )
        os.environ.setdefault("MASTER_ADDR", "127.0.0.1")
        os.environ.setdefault("MASTER_PORT", str(port))
    timeout = timeout or dist.constants.default_pg_timeout
    store, rank, size = next(dist.rendezvous(init_method or "env://", rank, size, timeout=timeout))
    store.set_timeout(timeout)
    return dist.PrefixStore("default_pg", store), rank, size


def _take_place(store: dist.Store, rank: int, size: int, bound_gpu: int | None = None) -> Place:
    has_gpus = device_type() == "cuda"
    try:
        if has_gpus:
            torch.cuda.init()
    except (RuntimeError, AssertionError) as error:
        raise InputError(f"torch cannot use the GPUs: {error}; to train on the CPU, set DS_ACCELERATOR=cpu") from None
    place = meet(store, rank, size, has_gpus, bound_gpu)
    if has_gpus:
        torch.cuda.set_device(place.gpu)
    return place


def _make_default_group(
    backend: str | None, timeout: timedelta | None, store: dist.Store, rank: int, size: int
) -> Place:
    place = _take_place(store, rank, size)
    # NCCL refuses two ranks on one GPU.
    takes_nccl = device_type() == "cuda" and _C.has_own_gpu()
    if backend in (None, "ccl", "nccl"):
        backend = "nccl" if takes_nccl else "gloo"
    device = current_device() if takes_nccl and "nccl" in backend else None
    dist.init_process_group(backend, timeout=timeout, world_size=size, rank=rank, store=store, device_id=device)
    atexit.register(_leave_default_group, os.getpid())
    return place


def _leave_default_group(process: int) -> None:
    if dist.is_initialized() and os.getpid() == process and not (c10d.is_failing() and "nccl" in dist.get_backend()):
        dist.destroy_process_group()
