"""Runs a model without its arithmetic, and counts the bytes that its tensors would take.

A hollow tensor is an ordinary one on the CPU, over pages that are never written, so it takes no memory and reads as
zeros. Unlike on the meta device, code that branches on its data still runs, and integers are really computed.
"""

import mmap
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

# Floats up to this many are really computed, since a model may branch on them.
_MOST_COMPUTED = 16
_MAP_NORESERVE = 0x4000
_MATMULS = {"mm", "addmm", "bmm", "baddbmm", "convolution", "_scaled_dot_product_flash_attention_for_cpu"}


def hollow(shape: Sequence[int], dtype: torch.dtype, strides: Sequence[int] | None = None) -> Tensor:
    with _disable_current_modes():
        like = (
            torch.empty(shape, device="meta") if strides is None else torch.empty_strided(shape, strides, device="meta")
        )
        count = like.untyped_storage().nbytes() // like.element_size()
        if count == 0:
            return torch.empty(shape, dtype=dtype)
        pages = mmap.mmap(-1, count * dtype.itemsize, mmap.MAP_PRIVATE | _MAP_NORESERVE)
        return torch.empty(0, dtype=dtype).set_(
            torch.frombuffer(pages, dtype=dtype).untyped_storage(), 0, shape, like.stride()
        )


def _is_large(value: Any) -> bool:
    return isinstance(value, Tensor) and value.is_floating_point() and value.numel() > _MOST_COMPUTED


def _on_meta(value: Any) -> Any:
    if isinstance(value, Tensor):
        return torch.empty_strided(value.shape, value.stride(), dtype=value.dtype, device="meta")
    return torch.device("meta") if isinstance(value, torch.device) else value


class PeakCounter(TorchDispatchMode):
    """Within this, operations on floats give hollow results. `peak` is the most bytes that the new tensors have had."""

    wants_fused_forms = True

    def __init__(self, widened: Sequence[torch.dtype]) -> None:
        """A matmul in one of the `widened` dtypes copies its operands and its result to fp32."""
        super().__init__()  # type: ignore[no-untyped-call]
        self.peak, self._bytes, self._widened = 0, 0, widened
        self._counted: set[int] = set()

    def __torch_dispatch__(self, operation: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = [one for one in pytree.tree_leaves((args, kwargs)) if isinstance(one, Tensor)]
        result = self._result_of(operation, args, kwargs or {}, given)
        made = [one for one in pytree.tree_leaves(result) if isinstance(one, Tensor) and one.layout == torch.strided]
        known = {id(one.untyped_storage()) for one in given if one.layout == torch.strided}
        for storage in (one.untyped_storage() for one in made):
            if id(storage) not in known and id(storage) not in self._counted:
                self._counted.add(id(storage))
                self._bytes += storage.nbytes()
                weakref.finalize(storage, self._forget, id(storage), storage.nbytes())
        is_matmul = operation.overloadpacket.__name__.removesuffix("_backward") in _MATMULS
        copies = sum(4 * one.numel() for one in given + made if is_matmul and one.dtype in self._widened)
        self.peak = max(self.peak, self._bytes + copies)
        return result

    def _forget(self, storage: int, size: int) -> None:
        self._counted.remove(storage)
        self._bytes -= size

    @staticmethod
    def _result_of(operation: Any, args: Any, kwargs: dict[str, Any], given: list[Tensor]) -> Any:
        target = kwargs.get("out", args[0] if args else None)
        if operation._schema.is_mutable and _is_large(target) and torch.Tag.inplace_view not in operation.tags:
            return target
        if operation.is_view or operation._schema.is_mutable:
            return operation(*args, **kwargs)
        try:
            shapes = operation(*pytree.tree_map(_on_meta, args), **pytree.tree_map(_on_meta, kwargs))
        except (RuntimeError, NotImplementedError):  # the result's shape depends on the data
            return operation(*args, **kwargs)
        results = pytree.tree_leaves(shapes)
        if not any(map(_is_large, given + results)) or not all(
            one is None or isinstance(one, Tensor) for one in results
        ):
            return operation(*args, **kwargs)
        if operation is torch.ops.aten._unsafe_view.default:
            return operation(*args, **kwargs)
        return pytree.tree_map_only(Tensor, lambda like: hollow(like.shape, like.dtype, like.stride()), shapes)
