"""Makes the process groups of the communication plugin c10d, which reaches this through torch operators.

They are not made by torch.distributed.new_group, whose names depend on all the groups that the program has made.
"""

import os
import secrets
import sys
import weakref
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

_native: Any = torch._C._distributed_c10d
_USUAL_TIMEOUT = timedelta(minutes=10)


class _Job:
    """Where the ranks of one default group meet, and the NCCL groups that they have made."""

    def __init__(self, open_store: Callable[[], dist.Store], address: str | None, timeout: timedelta) -> None:
        self.open_store, self.address, self._timeout = open_store, address, timeout
        self.on_gpus: dict[tuple[int, ...], tuple[str, Any]] = {}  # by their members, each with its name
        self.latest_on_hosts: Any = None  # torch's registry does not keep it alive until the plugin has its backend

    def timeout(self, seconds: float | None) -> timedelta:
        return self._timeout if seconds is None else timedelta(seconds=min(seconds, 1e6))

    def end(self, process: int) -> None:
        for _, group in self.on_gpus.values() if os.getpid() == process else ():
            group.abort() if is_failing() else group.shutdown()


_job = _Job(dist.distributed_c10d._get_default_store, None, _USUAL_TIMEOUT)


def is_failing() -> bool:
    """True if an exception is ending the program. An orderly end of NCCL would then wait for the other ranks."""
    return hasattr(sys, "last_value")


def use_store(open_store: Callable[[], dist.Store]) -> None:
    """Sets where the ranks meet, if they have no default group."""
    global _job
    _job = _Job(open_store, "127.0.0.1", _USUAL_TIMEOUT)


def follow_default_group(address: str | None, name: str) -> None:
    """From now on, groups have the default group's timeout, and end with it. `name` is the same on all ranks."""
    global _job
    world: Any = dist.group.WORLD
    options = getattr(world._get_backend(world._device_types[0]), "options", None)
    store = dist.PrefixStore(name, dist.distributed_c10d._get_default_store())
    _job = _Job(lambda: store, address, getattr(options, "_timeout", _USUAL_TIMEOUT))
    weakref.finalize(world, _job.end, os.getpid())


def _new_gloo(store: dist.Store, rank: int, size: int, timeout: timedelta) -> Any:
    if not _job.address or "GLOO_SOCKET_IFNAME" in os.environ:
        return _native.ProcessGroupGloo(store, rank, size, timeout)
    # By itself Gloo listens on the address of the host's name, which is often loopback.
    options = _native.ProcessGroupGloo._Options()
    options._timeout, options._devices = timeout, [_native.ProcessGroupGloo.create_device(hostname=_job.address)]
    return _native.ProcessGroupGloo(store, rank, size, options)


def _connect_hosts(key: str, rank: int, size: int, timeout_s: float | None) -> str:
    store = dist.PrefixStore(key, _job.open_store())
    gloo = _new_gloo(store, rank, size, _job.timeout(timeout_s))
    # Gloo fails on a rank that is still connecting if a quicker one has already closed its end.
    gloo.barrier().wait()
    group = _job.latest_on_hosts = _native.ProcessGroup(store, rank, size)
    group._register_backend(torch.device("cpu"), group.BackendType.GLOO, gloo)
    _native._register_process_group(key, group)
    return key


def _connect_gpus(members: list[int], rank: int, gpu: int, timeout_s: float | None) -> str:
    """All engines share these groups, since each rank's garbage collector ends an engine at a time of its own."""
    if tuple(members) not in _job.on_gpus:
        store = dist.PrefixStore(f"nccl/{hash(tuple(members))}", _job.open_store())
        device, options = torch.device("cuda", gpu), _native.ProcessGroupNCCL.Options()
        options._timeout, options.global_ranks_in_group = _job.timeout(timeout_s), members
        options.group_name = f"drawbar/{hash(tuple(members))}"
        # Since torch 2.16 a backend connects at once, and without a device it takes one by its rank.
        takes_device = _native.ProcessGroupNCCL is getattr(_native, "ProcessGroupNCCL2", None)
        nccl = _native.ProcessGroupNCCL(store, rank, len(members), options, *[device] * takes_device)
        group = _native.ProcessGroup(store, rank, len(members))
        group.bound_device_id = device
        group._register_backend(torch.device("cuda"), group.BackendType.NCCL, nccl)
        nccl.eager_connect_single_device(device)
        name = f"drawbar/{secrets.token_hex(8)}"
        _native._register_process_group(name, group)
        _job.on_gpus[tuple(members)] = name, group
    return _job.on_gpus[tuple(members)][0]


_library = torch.library.Library("drawbar", "DEF")
_library.define("connect_hosts(str key, int rank, int size, float? timeout_s) -> str")
_library.define("connect_gpus(int[] members, int rank, int gpu, float? timeout_s) -> str")
_library.impl("connect_hosts", _connect_hosts, "CompositeExplicitAutograd")
_library.impl("connect_gpus", _connect_gpus, "CompositeExplicitAutograd")
