"""A parameter between zero.Init and initialize: each rank has an equal share of its values, and the tensor is empty."""

import ctypes
import enum
import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from drawbar import _C
from drawbar._deepspeed.accelerator import get_accelerator

_ids = itertools.count()
_libc = ctypes.CDLL(None)


class ZeroParamStatus(enum.Enum):
    AVAILABLE = 1
    NOT_AVAILABLE = 2
    INFLIGHT = 3


def mark(parameter: Any) -> None:
    """Gives a whole parameter the attributes by which clients know one of ZeRO-3's."""
    vars(parameter).setdefault("ds_id", next(_ids))
    vars(parameter).update(ds_shape=parameter.shape, ds_numel=parameter.numel(), ds_active_sub_modules=set())
    vars(parameter).update(ds_status=ZeroParamStatus.AVAILABLE, ds_persist=False)
    # Unlike a lambda, this can be pickled with the parameter.
    vars(parameter)["partition_numel"] = functools.partial(int, math.ceil(parameter.numel() / dist.get_world_size()))


def share_of(whole: Tensor, rank: int, ranks: int) -> Tensor:
    """A copy, flat and filled up with zeros."""
    size = math.ceil(whole.numel() / ranks)
    own = whole.detach().reshape(-1)[rank * size : (rank + 1) * size]
    return torch.cat([own, own.new_zeros(size - own.numel())])


def from_shares(share: Tensor, shape: torch.Size, group: Any) -> Tensor:
    """All ranks of the group call."""
    whole = share.new_empty(dist.get_world_size(group), share.numel(), device=get_accelerator().current_device_name())
    dist.all_gather(list(whole), share.to(whole.device).reshape(-1), group)
    return whole.view(-1)[: shape.numel()].view(shape)


class Partition:
    """How one parameter is shared out. All ranks of the group make the same calls."""

    def __init__(
        self, group: Any, dtype: torch.dtype | None, stays_on_host: bool, store: _C.WeightStore | None
    ) -> None:
        self.group, self.dtype, self.stays_on_host, self.store = group, dtype, stays_on_host, store
        self._read_share: Callable[[], Tensor] | None = None  # while that is in the store
        self.users = 0  # the contexts that need it whole

    def split(self, parameter: Any, source: int | None) -> None:
        """With a `source`, that rank's values count."""
        whole = parameter.data.to(get_accelerator().current_device_name(), self.dtype).contiguous()
        if source is not None:
            dist.broadcast(whole, group=self.group, group_src=source)
        mark(parameter)
        share = share_of(whole, dist.get_rank(self.group), dist.get_world_size(self.group))
        parameter.data = whole.new_empty(0)
        if self.store:
            self._read_share, share = self.store.put(share), share.new_empty(0)
        parameter.ds_tensor = share.cpu() if self.stays_on_host else share
        parameter.ds_status = ZeroParamStatus.NOT_AVAILABLE
        # glibc would keep what has been freed, so that a rank came to hold the whole model after all.
        if whole.numel() >= 1 << 18:
            _libc.malloc_trim(0)

    def join(self, parameter: Any) -> None:
        if is_split(parameter):
            parameter.data = self.take_values(parameter)
            parameter.ds_status = ZeroParamStatus.AVAILABLE

    def take_values(self, parameter: Any) -> Tensor:
        share = vars(parameter).pop("ds_tensor")
        if self._read_share:
            share, self._read_share = self._read_share(), None
        # The program may have cast the empty tensor.
        return from_shares(share, parameter.ds_shape, self.group).to(parameter.dtype)


def is_split(parameter: Tensor) -> bool:
    return "ds_tensor" in vars(parameter)


partitions: Any = WeakIdKeyDictionary()  # by parameter
