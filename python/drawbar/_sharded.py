"""Runs a model whose weights ZeRO-3 has sharded.

A unit's forward is wrapped, so that the engine gathers its parameters meanwhile. At other times they are of a subclass
that notices any use: within the model's forward that gathers them too, and outside it is an error.
"""

import contextlib
import dataclasses
import functools
import types
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from drawbar import _C
from drawbar._errors import Error
from drawbar._units import has_forward

# Functions that need no values. Of a tensor's attributes, only these few do.
_ON_SHAPES = {
    *("__dir__", "__hash__", "__len__", "_has_compatible_shallow_copy_type", "backward", "dim", "element_size"),
    *(
        "get_device",
        "grad",
        "is_complex",
        "is_contiguous",
        "is_floating_point",
        "is_inference",
        "ndimension",
        "nelement",
    ),
    *(
        "numel",
        "register_hook",
        "register_post_accumulate_grad_hook",
        "requires_grad_",
        "size",
        "storage_offset",
        "stride",
    ),
}
_ATTRIBUTES_WITH_VALUES = {"H", "T", "data", "imag", "mH", "mT", "real"}
_CONVERSIONS = {"bfloat16", "cpu", "cuda", "float", "half", "to"}

# By the ids of their sharded parameters.
_models: weakref.WeakValueDictionary[int, "ShardedModel"] = weakref.WeakValueDictionary()


class Unit(NamedTuple):
    native: _C.Unit
    parameters: list[nn.Parameter]  # the sharded ones


def is_sharded(value: object) -> bool:
    return hasattr(type(value), "_require_values")


def require_values(parameter: Any) -> None:
    """Gathers it if a forward is running, and else raises."""
    parameter._require_values()


def keep_until_backward(parameter: Tensor) -> bool:
    """Has the running forward use the parameter as if it had called its unit, so that backward all-gathers it too.

    Returns False for a sharded parameter if no forward of its model is running.
    """
    model = _models.get(id(parameter))
    return model is None or model.enter_unit_of(parameter)


class ShardedModel:
    """The model keeps this alive, and this does not keep the engine alive."""

    def __init__(
        self, model: nn.Module, units: dict[nn.Module, Unit], engine: _C.Engine, names: dict[int, str]
    ) -> None:
        self._engine = weakref.ref(engine)
        self._names = names
        self._unit_of = {id(p): unit for unit in units.values() for p in unit.parameters}
        _models.update(dict.fromkeys(self._unit_of, self))
        self._uses = Counter(dict.fromkeys(self._unit_of, 1))
        self._classes: dict[type, type] = {
            type(p): self._guarded_class(type(p)) for unit in units.values() for p in unit.parameters
        }
        # For each forward that is running: the units that it has entered, with what `enter` gave.
        self._forwards: list[list[tuple[Unit, int]]] = []
        self._own_forwards: weakref.WeakKeyDictionary[nn.Module, Any] = weakref.WeakKeyDictionary()
        self._wrap_down_to_units(model, units)
        self.guard({id(p): p for unit in units.values() for p in unit.parameters}.values())

    def unguard(self, parameters: Iterable[Tensor]) -> None:
        """For as long as they have values. Calls nest."""
        for parameter in parameters:
            if id(parameter) in self._uses:
                self._uses[id(parameter)] += 1
                if self._uses[id(parameter)] == 1:
                    parameter.__class__ = type(parameter).__bases__[0]

    def guard(self, parameters: Iterable[Tensor]) -> None:
        for parameter in parameters:
            if id(parameter) in self._uses:
                self._uses[id(parameter)] -= 1
                if self._uses[id(parameter)] == 0:
                    parameter.__class__ = self._classes[type(parameter)]

    def enter_unit_of(self, parameter: Tensor) -> bool:
        """The unit is left with the innermost running forward. Returns False if there is none."""
        if self._forwards:
            self._enter(self._unit_of[id(parameter)])
        return bool(self._forwards)

    def guarded_classes(self) -> Iterable[type]:
        return self._classes.values()

    def unwrap(self) -> None:
        for key in self._unit_of:
            del _models[key]
        for module, forward in self._own_forwards.items():
            module.__dict__.pop("forward", None)  # transformers may have taken it off
            if forward:
                module.__dict__["forward"] = forward

    def _wrap_down_to_units(self, module: nn.Module, units: dict[nn.Module, Unit]) -> bool:
        holds_units = module in units or any([self._wrap_down_to_units(child, units) for child in module.children()])
        if holds_units and has_forward(module) and module not in self._own_forwards:
            self._own_forwards[module] = module.__dict__.get("forward")
            module.__dict__["forward"] = types.MethodType(self._wrapped_forward(module, units.get(module)), module)
        return holds_units

    def _wrapped_forward(self, module: nn.Module, unit: Unit | None) -> Callable[..., Any]:
        own_forward = self._own_forwards[module]
        # A deep copy of the module must run such a method on itself.
        is_method = isinstance(own_forward, types.MethodType) and own_forward.__self__ is module
        begin, end = torch.compiler.disable(self._begin_forward), torch.compiler.disable(self._end_forward)

        @functools.wraps(type(module).forward)
        def forward(called: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            try:
                begin(called, unit)
                if own_forward and not is_method:
                    output = own_forward(*args, **kwargs)
                else:
                    output = (own_forward.__func__ if is_method else type(called).forward)(called, *args, **kwargs)
            except BaseException:
                # The first cause is the one to report.
                with contextlib.suppress(Error):
                    end(None)
                raise
            return end(output)

        forward.__name__ = "forward"
        # torch.compile takes the module's own code, and leaves the gathering out.
        wrapped: Callable[..., Any] = torch.compiler.disable(forward, recursive=False)
        return wrapped

    def _begin_forward(self, module: nn.Module, unit: Unit | None) -> None:
        self._forwards.append([])
        # A deep copy of the module has this forward too, but parameters of its own.
        if unit and module in self._own_forwards:
            self._enter(unit)

    def _end_forward(self, output: Any) -> Any:
        entered = self._forwards.pop()
        if not entered:
            return output
        results = given = list(_tensors_in(output))
        for unit, entry in reversed(entered):
            results = unit.native.leave(entry, results)
            self.guard(unit.parameters)
        copies = {id(old): new for old, new in zip(given, results, strict=True) if old is not new}
        return _with_copies(output, copies) if copies else output

    def _enter(self, unit: Unit) -> None:
        self._live_engine(unit.parameters[0])
        self._forwards[-1].append((unit, unit.native.enter()))
        self.unguard(unit.parameters)

    def _live_engine(self, parameter: Tensor) -> _C.Engine:
        if engine := self._engine():
            return engine
        raise Error(
            f'the parameter "{self._names[id(parameter)]}" was sharded by an engine that is gone, and its values with '
            "it; keep the engine, or take its full_state_dict first"
        )

    def _require_values(self, parameter: Tensor) -> None:
        if self._live_engine(parameter).has_values(parameter):
            return
        if not self.enter_unit_of(parameter):
            raise Error(
                f'the parameter "{self._names[id(parameter)]}" is sharded over the ranks; use it within '
                "drawbar.GatheredParameters, or take all weights from engine.full_state_dict()"
            )

    def _guarded_class(self, plain: type) -> type:
        def on_use(guarded: type, function: Any, _: object, args: Any = (), kwargs: Any = None) -> Any:
            kwargs = kwargs or {}
            with torch._C.DisableTorchFunctionSubclass():
                # model.to(...) does these to a parameter that is already there.
                if function.__name__ == "__set__" and args[0] is args[1]:
                    return None
                if function.__name__ in _CONVERSIONS and function(*args, **kwargs) is args[0]:
                    return args[0]
                for value in pytree.tree_leaves((args, kwargs)) if _needs_values(function) else ():
                    if is_sharded(value):
                        require_values(value)
                return function(*args, **kwargs)

        members = {
            "__torch_function__": classmethod(torch.compiler.disable(on_use)),
            "__repr__": lambda p: f"ShardedParameter(shape={tuple(p.shape)}, dtype={p.dtype})",
            "__module__": "drawbar",
            "_require_values": lambda p: self._require_values(p),
        }
        guarded: type = type(plain)("ShardedParameter", (plain,), members)
        return guarded


def _fields_of(value: Any) -> list[str]:
    is_instance = dataclasses.is_dataclass(value) and not isinstance(value, type)
    return [field.name for field in dataclasses.fields(value)] if is_instance else []


def _tensors_in(output: Any) -> Iterator[Tensor]:
    for leaf in pytree.tree_leaves(output):
        if isinstance(leaf, Tensor):
            yield leaf
        for name in _fields_of(leaf):
            yield from _tensors_in(getattr(leaf, name))


def _with_copies(output: Any, copies: dict[int, Tensor]) -> Any:
    def replaced(leaf: Any) -> Any:
        for name in _fields_of(leaf):
            object.__setattr__(leaf, name, _with_copies(getattr(leaf, name), copies))
        return copies.get(id(leaf), leaf)

    return pytree.tree_map(replaced, output)


def _needs_values(function: Any) -> bool:
    name: str = function.__name__
    if name in ("__get__", "__set__", "__delete__"):
        return getattr(function.__self__, "__name__", "") in _ATTRIBUTES_WITH_VALUES
    return not (name in _ON_SHAPES or name.startswith("new_") or name.endswith("_like"))
