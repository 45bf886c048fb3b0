"""A site is one place in a model where a fused form may replace the model's own code."""

import functools
import types
import weakref
from collections import deque
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as all_modules
from torch.utils.checkpoint import checkpoint

from drawbar import _C
from drawbar._mesh.exchange import is_exchange
from drawbar._zero.guard import is_sharded, plain_class, require_values

# A fused form takes its site and the call's arguments. It returns the result, or a string that says why it declines.
Form = Callable[..., Any]

_HOOKS = ("_forward_hooks", "_forward_pre_hooks", "_backward_hooks", "_backward_pre_hooks")
_GLOBAL_HOOKS = [getattr(all_modules, f"_global{name}") for name in _HOOKS]

_REPLACED = "_drawbar_replaced"

FUSED = ""  # the outcome of a call that was not declined

# Maps a module's id to its site, while the engine lives. A copy of a module has none, so it runs its own code.
sites: weakref.WeakValueDictionary[int, "Site"] = weakref.WeakValueDictionary()


class Site:
    def __init__(self, kind: str, module: nn.Module, operations: Callable[..., _C.FusedOperations]) -> None:
        self.kind = kind  # the layer's name in the report, such as "linear"
        self.module = module
        self.operations = operations  # returns the fused operations for a given eps
        self.outcomes: set[str] = set()
        self.forward: Callable[..., Any] | None = None  # the fused forward, if the module is a single layer
        self.rows: Site | None = None  # for a head, the site that chooses the rows with a label
        self.is_recomputed = False  # the config has the model's blocks run again in backward
        self.ends_block = False  # the module is the last matmul of a block
        self.skipped_child = ""  # the name of a child that the fused form does not call
        # The latest changes in the result of `_watcher()`, each with autograd's sequence number at the time.
        self._watchers: deque[tuple[int, str]] = deque(maxlen=64)

    def attempt(self, form: Form, *args: Any, **kwargs: Any) -> Any:
        """Returns the form's result, or None if the model's own code must run."""
        result = self._watcher_in_forward() or form(self, *args, **kwargs)
        is_declined = isinstance(result, str)
        self.outcomes.add(result if is_declined else FUSED)
        return None if is_declined else result

    def obstacle(self, x: Any, *others: Any) -> str:
        """Says why the plugin cannot take these tensors, or is empty if it can. It all-gathers a sharded weight."""
        alike = [tensor for tensor in others if tensor is not None]
        return special_among(x, *alike) or self.operations().obstacle(x, alike)

    def _watcher(self) -> str:
        """Returns why fusing would hide operations from a torch mode or a hook, or "" if it would not."""
        if torch._C._is_torch_function_mode_enabled() or has_dispatch_mode():
            return "a mode of torch watches the operations"
        child = self.module._modules.get(self.skipped_child)
        return f"a hook on its {self.skipped_child}" if child is not None and hooks_of(child) else ""

    def _watcher_in_forward(self) -> str:
        """Like `_watcher`, but while activation checkpointing recomputes, it repeats the original forward's answer.

        Both runs must save the same tensors, although modes and hooks may have changed in between. The autograd node
        that backward is running tells which forward is being recomputed.
        """
        watcher = self._watcher()
        node = torch._C._current_autograd_node()
        if node is None and torch.is_grad_enabled() and (not self._watchers or watcher != self._watchers[-1][1]):
            self._watchers.append((torch.autograd._get_sequence_nr(), watcher))
        # A reentrant checkpoint saves nothing in its forward, and so has no hooks for saved tensors.
        if node is None or saving_hooks() is None:
            return watcher
        return next((earlier for time, earlier in reversed(self._watchers) if time <= node._sequence_nr()), watcher)


def has_dispatch_mode() -> bool:
    """The mode that counts bytes for an estimate is no such mode, since it wants to see the fused forms."""
    modes = map(torch._C._get_dispatch_stack_at, range(torch._C._len_torch_dispatch_stack()))
    return not all(hasattr(mode, "wants_fused_forms") for mode in modes)


def special_among(*tensors: Any) -> str:
    """Names a tensor that is not an ordinary one with values, or is empty. It all-gathers a sharded weight."""
    for tensor in tensors:
        if tensor is None or type(tensor) is Tensor or type(tensor) is nn.Parameter:
            continue
        if not is_sharded(tensor) or plain_class(tensor) not in (Tensor, nn.Parameter):
            return "a subclass of Tensor"
        require_values(tensor)
        if _C.is_lazy(tensor):
            return "a sharded weight outside the model's forward"
    return ""


def saving_hooks() -> tuple[Any, Any] | None:
    """Returns the hooks that pack and unpack the tensors which autograd saves, if there are any."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True)


def is_checkpointing() -> bool:
    """True within both runs of a checkpoint that is not reentrant."""
    hooks = saving_hooks()
    return hooks is not None and getattr(hooks[0], "__module__", "") == checkpoint.__module__


def hooks_of(module: nn.Module) -> list[Any]:
    """Leaves out the mesh's, which the fused forms know."""
    tables = (*map(vars(module).__getitem__, _HOOKS), *_GLOBAL_HOOKS)
    return [hook for table in tables if table for hook in table.values() if not is_exchange(hook)]


def set_method(module: nn.Module, name: str, function: Callable[..., Any]) -> None:
    """Gives this one module a method, which copies and pickles of it do not get."""
    vars(module)[name] = types.MethodType(function, module)
    vars(module)["__getstate__"] = types.MethodType(_state_without_methods, module)


def set_forward(module: nn.Module, function: Callable[..., Any]) -> None:
    """Puts the function before the module's forward, whose signature it keeps, since Trainer reads that."""

    @functools.wraps(type(module).forward)
    def forward(called: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return function(called, *args, **kwargs)

    vars(forward)[_REPLACED] = vars(module).get("forward")
    set_method(module, "forward", forward)


def _state_without_methods(module: nn.Module) -> dict[str, Any]:
    return _without_methods(type(module).__getstate__(module))


def _without_methods(attributes: dict[str, Any]) -> dict[str, Any]:
    replaced = {name: getattr(value, _REPLACED, None) for name, value in attributes.items() if is_own_method(value)}
    return {name: value for name, value in (attributes | replaced).items() if value is not None or name not in replaced}


def is_own_method(value: object) -> bool:
    """True if the value is a method that `set_method` has installed."""
    return isinstance(value, types.MethodType) and getattr(value, "__globals__", {}).get("__package__") == __package__


def remove_methods(module: nn.Module) -> None:
    attributes = _without_methods(vars(module))
    for name in vars(module).keys() - attributes.keys():
        del vars(module)[name]
    vars(module).update(attributes)


def attempt(owner: object, form: Form, *args: Any, **kwargs: Any) -> Any:
    """Tries the form at the owner's site, if it has one. Returns None if the model's own code must run."""
    # torch.compile traces no further than this line, so it compiles the model's own code.
    if torch.compiler.is_compiling():
        return None
    site = sites.get(id(owner))
    return site and site.attempt(form, *args, **kwargs)
