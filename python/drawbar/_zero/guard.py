"""A sharded parameter keeps its shape, and gets a subclass that notices any use of its values."""

import copy
import enum
import functools
import itertools
import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.utils import _pytree as pytree

# These functions need no values.
_ON_SHAPES = {
    *("__dir__", "__hash__", "__len__", "_has_compatible_shallow_copy_type", "backward", "dim", "element_size"),
    *("get_device", "grad", "is_complex", "is_contiguous", "is_floating_point", "is_inference", "ndimension"),
    *("nelement", "numel", "register_hook", "register_post_accumulate_grad_hook", "requires_grad_", "size"),
    *("storage_offset", "stride"),
}
# Of a tensor's attributes, only these do.
_ATTRIBUTES_WITH_VALUES = {"H", "T", "data", "imag", "mH", "mT", "real"}
CONVERSIONS = {"bfloat16", "cpu", "cuda", "float", "half", "to"}

_ids = itertools.count()


class ZeroParamStatus(enum.Enum):
    AVAILABLE = 1
    NOT_AVAILABLE = 2
    INFLIGHT = 3


def mark(parameter: Any) -> None:
    """Gives a parameter the attributes by which DeepSpeed's clients know one of ZeRO-3's."""
    vars(parameter).setdefault("ds_id", next(_ids))
    vars(parameter).update(ds_shape=parameter.shape, ds_numel=parameter.numel(), ds_active_sub_modules=set())
    vars(parameter).update(ds_status=ZeroParamStatus.AVAILABLE, ds_persist=False)
    # Unlike a lambda, this can be pickled with the parameter.
    vars(parameter)["partition_numel"] = functools.partial(int, math.ceil(parameter.numel() / dist.get_world_size()))


def is_sharded(value: object) -> bool:
    return hasattr(type(value), "_drawbar_guard")


def require_values(tensor: Any) -> None:
    """All-gathers a sharded parameter if that is safe now, and else raises."""
    tensor._drawbar_guard.require_values(tensor)


def plain_class(tensor: Tensor) -> Any:
    """Returns the class that the tensor has when it is not sharded."""
    return type(tensor).__bases__[0] if is_sharded(tensor) else type(tensor)


def remove_guard(tensor: Tensor) -> None:
    tensor.__class__ = plain_class(tensor)


def needs_values(function: Any) -> bool:
    name: str = function.__name__
    if name in ("__get__", "__set__", "__delete__"):
        return getattr(function.__self__, "__name__", "") in _ATTRIBUTES_WITH_VALUES
    return not (name in _ON_SHAPES or name.startswith("new_") or name.endswith("_like"))


def without_values(like: Tensor, shape: torch.Size) -> Tensor:
    """Returns a tensor that has that shape, but memory for only one element."""
    return like.new_full((), math.nan).expand(shape)


class Guard:
    """Decides what happens when a tensor without values is used."""

    def __init__(self) -> None:
        self._classes: dict[type, type] = {}

    def put_on(self, tensor: Tensor) -> Tensor:
        plain = type(tensor)
        if plain not in self._classes:
            self._classes[plain] = self._guarded_class(plain)
        tensor.__class__ = self._classes[plain]
        return tensor

    def require_values(self, tensor: Tensor) -> None:
        raise NotImplementedError

    def on_use(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Runs one of torch's functions, among whose arguments is a guarded tensor."""
        for value in pytree.tree_leaves((args, kwargs)) if needs_values(function) else ():
            if is_sharded(value):
                require_values(value)
        return function(*args, **kwargs)

    def deep_copy(self, tensor: Any, memo: dict[int, Any]) -> Any:
        plain = plain_class(tensor)
        self.require_values(tensor)
        return plain.__deepcopy__(tensor, memo) if is_sharded(tensor) else copy.deepcopy(tensor, memo)

    def _guarded_class(self, plain: type) -> type:
        def torch_function(_: type, function: Any, __: object, args: Any = (), kwargs: Any = None) -> Any:
            with torch._C.DisableTorchFunctionSubclass():
                return self.on_use(function, args, kwargs or {})

        members = {
            "__torch_function__": classmethod(torch.compiler.disable(torch_function)),
            "__deepcopy__": lambda tensor, memo: self.deep_copy(tensor, memo),
            "__repr__": lambda tensor: f"ShardedParameter(shape={tuple(tensor.shape)}, dtype={tensor.dtype})",
            "__module__": "drawbar",
            "ds_status": property(lambda _: ZeroParamStatus.NOT_AVAILABLE),
            "_drawbar_guard": self,
        }
        # peft and transformers tell the kinds of quantized weights by the names of their classes.
        name = "ShardedParameter" if plain in (Tensor, torch.nn.Parameter) else plain.__name__
        guarded: type = type(plain)(name, (plain,), members)
        return guarded
