"""Lets code that addresses a tensor's memory, as saving does, work on a sharded weight and on its views.

LibTorch's operations gather such a lazy tensor by themselves. The few functions here go past them.
"""

from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from drawbar import _C

_ON_MEMORY = {
    *(
        "__array__",
        "__cuda_array_interface__",
        "__dlpack__",
        "__reduce_ex__",
        "_typed_storage",
        "data_ptr",
        "is_shared",
    ),
    *("numpy", "share_memory_", "storage", "tolist", "untyped_storage"),
}


def needs_memory(function: Any) -> bool:
    return function.__name__ in _ON_MEMORY


def call_on_lazy(function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Runs one of torch's functions, while subclasses do not intercept it."""
    # These two take their device from the tensor's dispatch key.
    if function.__name__ in ("new", "new_tensor") and _C.is_lazy(args[0]):
        return function(args[0].new_empty(0), *args[1:], **kwargs)
    if needs_memory(function) or (function.__name__ == "__format__" and args[0].dim() == 0):
        result = function(_C.values_of(args[0]).requires_grad_(args[0].requires_grad), *args[1:], **kwargs)
        return args[0] if function.__name__ == "share_memory_" else result
    result = function(*args, **kwargs)
    for value in pytree.tree_leaves(result) if isinstance(result, Tensor | tuple | list) else ():
        if type(value) is Tensor and _C.is_lazy(value):
            value.__class__ = ShardedTensor
    return result


def _torch_function(_: type, function: Any, __: object, args: Any = (), kwargs: Any = None) -> Any:
    with torch._C.DisableTorchFunctionSubclass():
        return call_on_lazy(function, args, kwargs or {})


class ShardedTensor(Tensor):
    """A view of a sharded weight, such as its `.data` or its entry in `state_dict()`."""

    __torch_function__: Any = classmethod(torch._disable_dynamo(_torch_function))

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        return self.detach().clone()

    def __repr__(self) -> str:  # type: ignore[override]
        return f"ShardedTensor(shape={tuple(self.shape)}, dtype={self.dtype})"


def name_storage(entry: Tensor, parameter: Tensor) -> None:
    """Lets transformers ask which entries of a state_dict share their memory, as it does on ranks that do not save."""
    vars(entry)["untyped_storage"] = _StorageName(id(parameter), parameter.nbytes)


class _StorageName:
    """Stands for `untyped_storage` and its result, and tells storages apart without giving their values."""

    def __init__(self, identity: int, size: int) -> None:
        self._identity, self._size = identity, size

    def __call__(self) -> "_StorageName":
        return self

    def data_ptr(self) -> int:
        return self._identity

    def nbytes(self) -> int:
        return self._size
