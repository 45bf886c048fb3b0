"""The ranks' first meeting, which tells each its place on its host, its GPU, and the address that others reach it by.

It goes through torch's store, since no collective can run before a rank knows its GPU.
"""

import ipaddress
import itertools
import json
import os
import secrets
import socket
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from drawbar import _C

_rounds = itertools.count()


class _Introduction(NamedTuple):
    host: str
    job: str
    gpu: int  # the current one
    address: str | None  # from which the rank reaches the store


class Place(NamedTuple):
    job: str  # the same on all ranks, and new with each meeting
    gpu: int
    address: str | None  # None if only the host's name can tell


def meet(store: dist.Store, rank: int, size: int, has_gpus: bool, bound_gpu: int | None = None) -> Place:
    """Tells the engine this rank's place. `bound_gpu` is the one that the program's own group is bound to."""
    # Ranks can share memory if they have one kernel, one user and one network namespace.
    host = Path("/proc/sys/kernel/random/boot_id").read_text(), os.geteuid(), os.readlink("/proc/self/ns/net")
    store_host = getattr(getattr(store, "_underlying_non_prefix_store", store), "host", None)
    gpu = torch.cuda.current_device() if has_gpus else 0
    own = _Introduction(str(host), secrets.token_hex(8), gpu, store_host and _address_towards(store_host))
    everyone = [_Introduction(*one) for one in _exchange(store, rank, size, own)]

    hosts = [one.host for one in everyone]
    local_rank = hosts[:rank].count(own.host)
    _C.set_placement(rank, size, local_rank, hosts.count(own.host), everyone[0].job)
    # A current device of 0 may be the program's choice or torch's default. Only the other ranks' show which.
    if has_gpus and not any(one.gpu for one in everyone):
        by_rank = int(os.environ.get("LOCAL_RANK", local_rank)) % torch.cuda.device_count()
        gpu = by_rank if bound_gpu is None else bound_gpu
    if has_gpus:
        # Ranks may each see other GPUs under one index, or choose the same.
        gpus = _exchange(store, rank, size, f"{host[0]} {torch.cuda.get_device_properties(gpu).uuid}")
        _C.set_has_own_gpu(len(set(gpus)) == size)
    return Place(everyone[0].job, gpu, "127.0.0.1" if len(set(hosts)) == 1 else _outside_address(own, everyone))


def _exchange(store: dist.Store, rank: int, size: int, value: Any) -> list[Any]:
    # torchrun's store outlives a group, and a restart.
    prefix = f"drawbar/meeting/{os.environ.get('TORCHELASTIC_RESTART_COUNT', 0)}/{next(_rounds)}"
    store.set(f"{prefix}/{rank}", json.dumps(value))
    return [json.loads(text) for text in store.multi_get([f"{prefix}/{other}" for other in range(size)])]


def _outside_address(own: _Introduction, everyone: list[_Introduction]) -> str | None:
    """On the store's own host, the store's name may mean loopback. The route to another host then tells."""
    outside = [one for one in everyone if one.address and not ipaddress.ip_address(one.address).is_loopback]
    if own in outside:
        return own.address
    return next((_address_towards(one.address) for one in outside if one.address), None)


def _address_towards(host: str) -> str | None:
    """Asks the routing table. Connecting a datagram socket sends nothing."""
    try:
        family, kind, _, _, target = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, kind) as probe:
            probe.connect(target)
            return str(probe.getsockname()[0])
    except OSError:
        return None
