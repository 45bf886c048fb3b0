"""Makes the process groups of the communication plugin c10d, which reaches this through a torch operator.

They are not made by torch.distributed.new_group, whose names depend on all the groups that the program has made.
"""

from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

_native: Any = torch._C._distributed_c10d
_open_store: Callable[[], dist.Store] = dist.distributed_c10d._get_default_store
_latest_group: Any = None  # torch's registry does not keep it alive until the plugin has taken its backends


def use_store(open_store: Callable[[], dist.Store]) -> None:
    """Sets where the ranks meet, if they have no default group."""
    global _open_store
    _open_store = open_store


def _new_process_group(key: str, rank: int, size: int, timeout_s: float, is_on_gpu: bool) -> None:
    global _latest_group
    store, timeout = dist.PrefixStore(key, _open_store()), timedelta(seconds=min(timeout_s, 1e6))
    group = _latest_group = _native.ProcessGroup(store, rank, size)
    gloo = _native.ProcessGroupGloo(dist.PrefixStore("cpu", store), rank, size, timeout)
    # Gloo fails on a rank that is still connecting if a quicker one has already closed its end.
    gloo.barrier().wait()
    group._register_backend(torch.device("cpu"), group.BackendType.GLOO, gloo)
    if is_on_gpu:
        options = _native.ProcessGroupNCCL.Options()
        options._timeout = timeout
        nccl = _native.ProcessGroupNCCL(dist.PrefixStore("cuda", store), rank, size, options)
        group._register_backend(torch.device("cuda"), group.BackendType.NCCL, nccl)
    _native._register_process_group(key, group)


_library = torch.library.Library("drawbar", "DEF")
_library.define("new_process_group(str key, int rank, int size, float timeout_s, bool is_on_gpu) -> ()")
_library.impl("new_process_group", _new_process_group, "CompositeExplicitAutograd")
