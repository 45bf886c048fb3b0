"""The base of all that the mesh adds to a model's modules."""

import types
from typing import Any, NoReturn

from torch import nn

from drawbar._errors import Error

# A model hands this keyword on to its blocks and their attention. So activation checkpointing saves it too.
PIECES = "drawbar_pieces"


class Exchange:
    """A hook or a method that talks to other ranks. A copy of the model shares it, and so computes the same."""

    def __deepcopy__(self, _: object) -> "Exchange":
        return self

    def __reduce__(self) -> NoReturn:
        raise Error("the model is spread over the ranks, so it cannot be pickled; save engine.full_state_dict()")

    def __call__(self, module: Any, /, *args: Any, **kwargs: Any) -> Any:
        raise NotImplementedError

    def run_before(self, module: nn.Module) -> None:
        module.register_forward_pre_hook(self, with_kwargs=True)

    def run_after(self, module: nn.Module) -> None:
        module.register_forward_hook(self, with_kwargs=True, prepend=True)

    def run_as(self, module: nn.Module, method: str) -> None:
        vars(module)[method] = types.MethodType(self, module)


def is_exchange(value: object) -> bool:
    return isinstance(getattr(value, "__func__", value), Exchange)


def remove_exchanges(model: nn.Module) -> None:
    for module in model.modules():
        tables: list[dict[Any, Any]] = [vars(module), module._forward_hooks, module._forward_pre_hooks]
        for table in tables:
            for key in [key for key, value in table.items() if is_exchange(value)]:
                del table[key]
