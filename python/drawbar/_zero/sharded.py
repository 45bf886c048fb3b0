"""Runs a model whose weights ZeRO-3 has sharded.

A unit's forward is wrapped, so that the engine all-gathers its parameters meanwhile. At other times they are guarded:
a use within the model's forward all-gathers them too, and outside it they are lazy tensors, which any use gathers.
"""

import contextlib
import dataclasses
import functools
import types
import weakref
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from drawbar import _C
from drawbar._errors import Error
from drawbar._zero.consolidated import Consolidated
from drawbar._zero.guard import Guard, is_sharded, mark, needs_values, plain_class, remove_guard, require_values
from drawbar._zero.lazy import call_on_lazy
from drawbar._zero.units import has_forward, instance_forward

if TYPE_CHECKING:
    from drawbar._engine.engine import Engine

# Maps the id of a sharded parameter to its model.
_models: weakref.WeakValueDictionary[int, "ShardedModel"] = weakref.WeakValueDictionary()


class Unit(NamedTuple):
    native: _C.Unit
    parameters: list[Tensor]  # the sharded ones


class _Owner:
    """By this a module keeps the engine that has its values. A copy of the module does not.

    Each module down to the units has one, since it may outlive the rest, as in peft's merge_and_unload.
    """

    def __init__(self, engine: "Engine", own_forward: Any) -> None:
        self.engine, self.own_forward = engine, own_forward

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return type(None), ()


def shard_model(engine: "Engine", units: dict[nn.Module, tuple[_C.Unit, list[Tensor]]]) -> "ShardedModel | None":
    """Guards the parameters that the C++ engine has sharded. Returns None if there are none."""
    model, native = engine.module, engine._native
    absent = {owner: Unit(unit, [p for p in own if not native.has_values(p)]) for owner, (unit, own) in units.items()}
    absent = {owner: unit for owner, unit in absent.items() if unit.parameters}
    sharded = ShardedModel(engine, absent) if absent else None
    if engine.zero_optimization_partition_weights():
        vars(model)["ds_external_parameters"] = tuple
        for parameter in model.parameters():
            mark(parameter)
            vars(parameter)["ds_persist"] = not is_sharded(parameter)
    return sharded


def keep_until_backward(parameter: Tensor) -> bool:
    """Has the running forward use the parameter as if it had called its unit, so that backward all-gathers it too.

    Returns False for a sharded parameter if no forward of its model is running.
    """
    model = _models.get(id(parameter))
    return model is None or model.enter_unit_of(parameter)


def call_as_unit_of(parameter: Tensor, function: Callable[[], Tensor]) -> Tensor:
    """Runs the function as if it were the forward of the parameter's unit, if that is sharded."""
    model = _models.get(id(parameter))
    return function() if model is None else model.call_as_unit_of(parameter, function)


class ShardedModel(Guard):
    """The parameters keep this alive, so it must keep neither a module nor the engine alive."""

    def __init__(self, engine: "Engine", units: dict[nn.Module, Unit]) -> None:
        super().__init__()
        model = engine.module
        self._engine, self._root, self._names = weakref.ref(engine), weakref.ref(model), engine._model.names
        self._unit_of = {id(p): unit for unit in units.values() for p in unit.parameters}
        _models.update(dict.fromkeys(self._unit_of, self))
        self._uses = Counter(dict.fromkeys(self._unit_of, 1))
        # For each forward that is running: the units that it has entered, with what `enter` gave.
        self._forwards: list[list[tuple[Unit, int]]] = []
        self._modules: weakref.WeakSet[nn.Module] = weakref.WeakSet()  # the units, and all that hold them
        self._unit_modules = weakref.WeakSet(units)
        self._consolidated: Consolidated | None = None
        self._wrap_down_to_units(model, units, engine)
        self.guard({id(p): p for unit in units.values() for p in unit.parameters}.values())

    def unguard(self, parameters: Iterable[Tensor]) -> None:
        """Gives the parameters their own class back while they have values. Calls nest."""
        self.set_consolidated(None)
        for parameter in parameters:
            if id(parameter) in self._uses:
                self._uses[id(parameter)] += 1
                if self._uses[id(parameter)] == 1:
                    remove_guard(parameter)

    def guard(self, parameters: Iterable[Tensor]) -> None:
        for parameter in parameters:
            if id(parameter) in self._uses:
                self._uses[id(parameter)] -= 1
                if self._uses[id(parameter)] == 0:
                    self.put_on(parameter)

    def set_consolidated(self, wholes: Mapping[int, Tensor] | None) -> None:
        """Says which whole tensors this rank has for saving, or with None that the weights may change."""
        if self._consolidated:
            self._consolidated.end()
        self._consolidated = None if wholes is None else Consolidated(self._unit_modules, wholes)

    def enter_unit_of(self, parameter: Tensor) -> bool:
        """The unit is left with the innermost running forward. Returns False if there is none."""
        if self._forwards:
            self._enter(self._unit_of[id(parameter)])
        return bool(self._forwards)

    def call_as_unit_of(self, parameter: Tensor, function: Callable[[], Tensor]) -> Tensor:
        self._forwards.append([])
        output = None
        try:
            self.enter_unit_of(parameter)
            output = function()
        finally:
            output = self._end_forward(None, output)
        return output  # type: ignore[no-any-return]

    def on_use(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if self._consolidated and function.__name__ != "detach" and needs_values(function):
            self.set_consolidated(None)
        for value in pytree.tree_leaves((args, kwargs)) if self._forwards and needs_values(function) else ():
            if is_sharded(value):
                require_values(value)
        is_assignment = function.__name__ == "__set__" and needs_values(function)
        if is_assignment and (args[0].dtype, args[0].device) != (args[1].dtype, args[1].device):
            raise Error(
                f'the sharded parameter "{self._names[id(args[0])]}" cannot change its dtype or device; convert a '
                "copy of the model, or take engine.full_state_dict(dtype)"
            )
        return call_on_lazy(function, args, kwargs)

    def require_values(self, tensor: Tensor) -> None:
        """Outside a forward, the parameter stays lazy."""
        self._require_engine(tensor)
        self.enter_unit_of(tensor)

    def deep_copy(self, tensor: Any, memo: dict[int, Any]) -> Any:
        # A parameter clones itself, which gathers it. Other classes copy their storage, which must be filled first.
        self._require_engine(tensor)
        engine: Any = self._engine()
        clones = plain_class(tensor).__deepcopy__ is nn.Parameter.__deepcopy__
        self.unguard([tensor]) if clones else engine._gather([tensor])
        try:
            return tensor.__deepcopy__(memo)
        finally:
            self.guard([tensor]) if clones else engine._release([tensor], None)

    def unwrap(self, parameters: Iterable[Tensor]) -> None:
        """Takes the guards and the wrappers off."""
        for parameter in parameters:
            if id(parameter) in self._unit_of:
                remove_guard(parameter)
        for key in self._unit_of:
            del _models[key]
        for module in self._modules:
            module.__dict__.pop("forward", None)  # transformers may have taken it off
            if forward := module.__dict__.pop("_drawbar_owner").own_forward:
                module.__dict__["forward"] = forward

    def _wrap_down_to_units(self, module: nn.Module, units: dict[nn.Module, Unit], engine: "Engine") -> bool:
        holds_units = module in units or any(
            [self._wrap_down_to_units(one, units, engine) for one in module.children()]
        )
        if holds_units and module not in self._modules:
            self._modules.add(module)
            module.__dict__["_drawbar_owner"] = _Owner(engine, module.__dict__.get("forward"))
            if has_forward(module):
                wrapped = self._wrapped_forward(module, units.get(module))
                module.__dict__["forward"] = types.MethodType(wrapped, module)
        return holds_units

    def _wrapped_forward(self, module: nn.Module, unit: Unit | None) -> Callable[..., Any]:
        own_forward = instance_forward(module)
        begin, end = torch.compiler.disable(self._begin_forward), torch.compiler.disable(self._end_forward)

        @functools.wraps(type(module).forward)
        def forward(called: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            try:
                begin(called, unit)
                output = (own_forward or type(called).forward)(called, *args, **kwargs)
            except BaseException:
                # The first cause is the one to report.
                with contextlib.suppress(Error):
                    end(None, None)
                raise
            return end(called, output)

        forward.__name__ = "forward"
        # torch.compile takes the module's own code, and leaves the gathering out.
        wrapped: Callable[..., Any] = torch.compiler.disable(forward, recursive=False)
        return wrapped

    def _begin_forward(self, module: nn.Module, unit: Unit | None) -> None:
        self._forwards.append([])
        self.set_consolidated(None)
        # A forward must not save views of weights that a new plan then moves.
        is_outermost = len(self._forwards) == 1 and torch._C._current_graph_task_id() == -1
        if is_outermost and module in self._modules and (engine := self._engine()):
            engine._follow_optimizer()
        # A deep copy of the module has this forward too, but parameters of its own.
        if unit and module in self._modules:
            self._enter(unit)

    def _end_forward(self, module: nn.Module | None, output: Any) -> Any:
        if entered := self._forwards.pop():
            output = self._leave(entered, output)
        # Another rank may still need this one for units that it has skipped.
        if module is self._root() and not self._forwards and (engine := self._engine()):
            engine._native.end_forward()
        return output

    def _leave(self, entered: list[tuple[Unit, int]], output: Any) -> Any:
        results = given = list(_tensors_in(output))
        for unit, entry in reversed(entered):
            results = unit.native.leave(entry, results)
            self.guard(unit.parameters)
        copies = {id(old): new for old, new in zip(given, results, strict=True) if old is not new}
        return _with_copies(output, copies) if copies else output

    def _enter(self, unit: Unit) -> None:
        self._require_engine(unit.parameters[0])
        # Ctrl-C is raised between two bytecodes, most likely right after the all-gather. One call leaves it no gap.
        self._forwards[-1].extend(zip([unit], iter(unit.native.enter, None), strict=False))
        self.unguard(unit.parameters)

    def _require_engine(self, parameter: Tensor) -> None:
        if self._engine() is None:
            raise Error(
                f'the parameter "{self._names[id(parameter)]}" was sharded by an engine that is gone, and its values '
                "with it; keep the engine or its model, or take its full_state_dict first"
            )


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
