"""A site is one place in a model where a fused form may stand in for the model's own code."""

import types
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from drawbar import _C
from drawbar._sharded import is_sharded, require_values

# A fused form takes its site and the call's arguments. It returns the result, or a string that says why it declines.
Form = Callable[..., Any]

FUSED = ""  # the outcome of a call that was not declined

# The sites of the live engines, by the id of their module. A copy of a module has none, so it runs its own code.
sites: weakref.WeakValueDictionary[int, "Site"] = weakref.WeakValueDictionary()


class Site:
    def __init__(self, kind: str, module: nn.Module, operations: Callable[..., _C.FusedOperations]) -> None:
        self.kind = kind  # its name in the report
        self.module = module
        self.operations = operations  # by their eps
        self.outcomes: set[str] = set()
        self.forward: Callable[..., Any] | None = None  # the swapped one, if the module is a single layer
        self._is_under_mode = False

    def attempt(self, form: Form, *args: Any, **kwargs: Any) -> Any:
        """Returns the form's result, or None if the model's own code must run."""
        # A checkpoint's recomputation runs outside the forward's modes, and must save the same tensors as it did.
        if torch._C._current_graph_task_id() < 0:
            self._is_under_mode = torch._C._is_torch_function_mode_enabled() or torch._C._len_torch_dispatch_stack() > 0
        result = "a mode of torch watches the operations" if self._is_under_mode else form(self, *args, **kwargs)
        is_declined = isinstance(result, str)
        self.outcomes.add(result if is_declined else FUSED)
        return None if is_declined else result

    def obstacle(self, x: Any, *others: Any) -> str:
        """Says why the plugin cannot take these tensors, or is empty if it can. It all-gathers a sharded weight."""
        alike = [tensor for tensor in others if tensor is not None]
        for tensor in x, *alike:
            if type(tensor) is Tensor or type(tensor) is nn.Parameter:
                continue
            if not is_sharded(tensor) or type(tensor).__bases__[0] is not nn.Parameter:
                return "a subclass of Tensor"
            require_values(tensor)
        return self.operations().obstacle(x, alike)


def set_method(module: nn.Module, name: str, function: Callable[..., Any]) -> None:
    """Gives this one module a method. Pickling stores only the function's name, so that must be one of its class's."""
    vars(module)[name] = types.MethodType(function, module)


def is_own_method(value: object) -> bool:
    """True for what `set_method` has made."""
    return isinstance(value, types.MethodType) and getattr(value, "__globals__", {}).get("__package__") == __package__


def remove_methods(module: nn.Module) -> None:
    for name in [name for name, value in vars(module).items() if is_own_method(value)]:
        del vars(module)[name]


def attempt(owner: object, form: Form, *args: Any, **kwargs: Any) -> Any:
    """Tries the form at the owner's site, if it has one. Returns None if the model's own code must run."""
    # torch.compile traces no further than this line, so it compiles the model's own code.
    if torch.compiler.is_compiling():
        return None
    site = sites.get(id(owner))
    return site and site.attempt(form, *args, **kwargs)
