"""Holds a parameter's values between zero.Init and initialize: each rank has an equal share of them."""

import copy
import ctypes
import math
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from drawbar import _C
from drawbar._parallel.distributed import current_device
from drawbar._zero.guard import Guard, is_sharded, mark, remove_guard, without_values
from drawbar._zero.initializers import Initializer

# From this many elements on, freed memory is worth handing back to the system.
_LARGE = 1 << 18
_libc = ctypes.CDLL(None)

shares: Any = WeakIdKeyDictionary()  # maps a parameter to its Share


def share_of(whole: Tensor, rank: int, ranks: int) -> Tensor:
    """Returns a flat copy of that rank's elements, padded with zeros."""
    size = math.ceil(whole.numel() / ranks)
    own = whole.detach().reshape(-1)[rank * size : (rank + 1) * size]
    return torch.cat([own, own.new_zeros(size - own.numel())])


def is_only_user(tensor: Tensor) -> bool:
    """True if no other tensor shares this one's memory. The second user is the storage's own Python object."""
    return torch._C._storage_Use_Count(tensor.untyped_storage()._cdata) <= 2


def from_shares(share: Tensor, shape: torch.Size, group: Any) -> Tensor:
    """All-gathers the shares. All ranks of the group call."""
    whole = share.new_empty(dist.get_world_size(group), share.numel(), device=current_device())
    dist.all_gather(list(whole), share.to(whole.device).reshape(-1), group)
    return whole.view(-1)[: shape.numel()].view(shape)


class Share:
    """This rank's share of one parameter. All ranks of the group make the same calls."""

    def __init__(
        self, guard: Guard, group: Any, dtype: torch.dtype | None, stays_on_host: bool, store: _C.WeightStore | None
    ) -> None:
        self.guard, self.group, self.dtype, self.stays_on_host, self.store = guard, group, dtype, stays_on_host, store
        self._read: Callable[[], Tensor] | None = None  # set while the share is on NVMe
        self.initializers: tuple[Initializer, ...] = ()  # this rank has called them since the last gather
        self.needs_modifier_rank = False
        self.users = 0  # the contexts that need the parameter whole

    def shard(self, parameter: Any, source: int | None) -> None:
        """Frees all values but this rank's share. With a `source`, that rank's values count."""
        whole = parameter.data.to(current_device(), self.dtype).contiguous()
        if source is not None:
            dist.broadcast(whole, group=self.group, group_src=source)
        mark(parameter)
        share = share_of(whole, dist.get_rank(self.group), dist.get_world_size(self.group))
        parameter.data = without_values(whole, whole.shape)
        if self.store:
            self._read, share = self.store.put(share), share.new_empty(0)
        parameter.ds_tensor = share.cpu() if self.stays_on_host else share
        self.guard.put_on(parameter)
        # glibc would keep what has been freed, so that a rank came to hold the whole model after all.
        if whole.numel() >= _LARGE:
            _libc.malloc_trim(0)

    def gather(self, parameter: Any) -> None:
        if is_sharded(parameter):
            parameter.data = self.take_values(parameter)

    def own(self, parameter: Any) -> Tensor:
        share: Tensor = self._read() if self._read else parameter.ds_tensor
        return share

    def take_values(self, parameter: Any) -> Tensor:
        """Returns the all-gathered values, and frees the share."""
        remove_guard(parameter)
        share, self._read = self.own(parameter), None
        del parameter.ds_tensor
        whole = from_shares(share, parameter.shape, self.group)
        source = self.initializing_rank()
        if source == dist.get_rank(self.group):
            for initializer in self.initializers:
                whole = initializer.apply(whole)
        self.initializers = ()
        # The program may have cast the parameter meanwhile.
        whole = whole.to(parameter.dtype)
        if source is not None:
            dist.broadcast(whole, group=self.group, group_src=source)
        return whole

    def initializing_rank(self) -> int | None:
        """Returns the first rank that has initializers to apply, whose values then count."""
        ranks = dist.get_world_size(self.group)
        first = torch.tensor(dist.get_rank(self.group) if self.initializers else ranks, device=current_device())
        dist.all_reduce(first, dist.ReduceOp.MIN, self.group)
        return int(first) if first < ranks else None

    def copy_with(self, parameter: Any) -> Tensor:
        """Returns a second sharded parameter with the same values. No rank needs another for that."""
        twin: Any = torch.nn.Parameter(without_values(parameter, parameter.shape), parameter.requires_grad)
        mark(twin)
        twin.ds_tensor, shares[twin] = parameter.ds_tensor.clone(), copy.copy(self)
        return self.guard.put_on(twin)


def hand_to_engine(parameter: Tensor) -> Tensor:
    """Returns the values of a parameter that an engine holds from now on."""
    values: Tensor = shares.pop(parameter).take_values(parameter)
    return values
