"""`optimizer.state`, `state_dict` and `load_state_dict` for an optimizer whose state a plugin holds."""

import weakref
from collections import defaultdict
from collections.abc import Iterator, Mapping, MutableMapping
from typing import Any

import torch
from torch import Tensor
from torch.optim import Optimizer

from drawbar import _C
from drawbar._errors import Error, InputError
from drawbar._mesh.cuts import whole_shape

# Adafactor's plugin derives these in each step, and keeps the two factors flat.
_DERIVED = {"row_mean", "step_size"}
_FACTORS = {"row_var": -1, "col_var": -2}  # each with the dimension that it is the mean over


class ParameterState(MutableMapping[str, Any]):
    """One parameter's state. Its tensors are lazy, so they follow the updates, and writes to them are kept."""

    def __init__(self, engine: _C.Engine, parameter: Tensor, extras: dict[str, Any]) -> None:
        self._parameter, self._extras = parameter, extras
        slots = engine.optimizer_slots(parameter)
        if _FACTORS.keys() <= slots.keys() or "variance" in slots:
            slots = {key: self._as_in_torch(key, slot) for key, slot in slots.items() if key not in _DERIVED}
        self._slots, self._engine = slots, weakref.ref(engine)

    def __getitem__(self, key: str) -> Any:
        return self._visible()[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._visible())

    def __len__(self) -> int:
        return len(self._visible())

    def __setitem__(self, key: str, value: Any) -> None:
        engine = self._engine()
        if key not in self._slots or engine is None:
            self._extras[key] = value
        elif value is None:
            del self[key]
        else:
            engine.set_optimizer_state(self._parameter, key, torch.as_tensor(value))
            # torch's SGD has no count, and takes a momentum buffer as the sign that it has stepped.
            if key != "step" and engine.updates_of(self._parameter) == 0:
                self["step"] = 1

    def __delitem__(self, key: str) -> None:
        engine = self._engine()
        if key not in self._slots or engine is None:
            del self._extras[key]
        else:
            engine.set_optimizer_state(self._parameter, key, torch.zeros(self._slots[key].shape))

    def __reduce__(self) -> Any:
        return dict, (self.copy(),)

    def __repr__(self) -> str:
        return f"ParameterState({', '.join(self)})"

    def clear(self) -> None:
        for key in (*self._slots, *self._extras):
            del self[key]

    def copy(self) -> dict[str, Any]:
        """Gathers the tensors."""
        return {key: value.clone() if key in self._slots else value for key, value in self.items()}

    def _visible(self) -> dict[str, Any]:
        """As in torch, a parameter has no state before its first update."""
        engine = self._engine()
        return (self._slots if engine and engine.updates_of(self._parameter) > 0 else {}) | self._extras

    def _as_in_torch(self, key: str, slot: Tensor) -> Tensor:
        if key not in _FACTORS:
            return slot
        shape = list(whole_shape(self._parameter))
        shape[_FACTORS[key]] = 1
        return slot.view(shape)


class PluginState(MutableMapping[Any, Any]):
    """This is `optimizer.state`. Once the engine is gone it is a plain one, and the optimizer may step by itself."""

    def __init__(self, engine: _C.Engine) -> None:
        self.engine = weakref.ref(engine)
        self._plain: defaultdict[Any, Any] = defaultdict(dict)
        self.is_lost = False  # an earlier engine has ended with it, and nothing has taken its place
        self.has_stepped = False
        self.follow(engine)

    def before_step(self) -> None:
        if self.is_lost:
            raise Error(
                "this optimizer's state has ended with an earlier engine; keep that one until the next is made, load a "
                "state, or call optimizer.state.clear() to start anew"
            )
        self.has_stepped = True

    def follow(self, engine: _C.Engine) -> None:
        """Learns which parameters the engine trains."""
        self._trained = {id(p): p for tensors in engine.group_parameters() for p in tensors}

    def __getitem__(self, key: Any) -> Any:
        engine = self._engine_of(key)
        return ParameterState(engine, key, self._plain[key]) if engine else self._plain[key]

    def __contains__(self, key: object) -> bool:
        engine = self._engine_of(key)
        return bool(self._plain.get(key)) or bool(engine and engine.updates_of(self._trained[id(key)]))

    def __iter__(self) -> Iterator[Any]:
        return iter([key for key in dict.fromkeys([*self._trained.values(), *self._plain]) if key in self])

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __setitem__(self, key: Any, value: Any) -> None:
        if not self._engine_of(key):
            self._plain[key] = value
            return
        given = value.copy() if isinstance(value, ParameterState) else dict(value)
        state = self[key]
        state.clear()
        state.update(given)

    def __delitem__(self, key: Any) -> None:
        self[key] = {}

    def __reduce__(self) -> Any:
        return defaultdict, (dict, {key: value.copy() for key, value in self.items()})

    def get(self, key: Any, default: Any = None) -> Any:
        return (self[key] or default) if id(key) in self._trained else self._plain.get(key, default)

    def clear(self) -> None:
        self.is_lost = self.has_stepped = False
        for key in self:
            del self[key]

    def _engine_of(self, key: object) -> _C.Engine | None:
        return self.engine() if id(key) in self._trained else None


def state_of_plugin(optimizer: Optimizer | None) -> PluginState | None:
    state: object = vars(optimizer).get("_plugin_state") if optimizer else None
    return state if isinstance(state, PluginState) and state.engine() else None


def hand_state_to(engine: _C.Engine, optimizer: Optimizer) -> None:
    """Makes the optimizer's state that of the engine, which takes over an earlier engine's."""
    earlier, state = optimizer.state, PluginState(engine)
    if isinstance(earlier, PluginState):
        state.update(earlier)
        has_tensors = any(len(engine.optimizer_slots(p)) > 1 for group in engine.group_parameters() for p in group[:1])
        state.is_lost = has_tensors and (earlier.is_lost or (earlier.has_stepped and earlier.engine() is None))
    if "_plugin_state" not in vars(optimizer):
        optimizer.register_state_dict_post_hook(_gather_state, prepend=True)
        optimizer.register_load_state_dict_pre_hook(_load_state)
        optimizer.register_load_state_dict_post_hook(take_assigned_state, prepend=True)
    vars(optimizer).update(state=state, _plugin_state=state)


def take_assigned_state(optimizer: Optimizer) -> None:
    """Loads a state that has been put in place of the engine's, as `optimizer.state = defaultdict(dict)` does."""
    if (state := state_of_plugin(optimizer)) is not None and vars(optimizer)["state"] is not state:
        given = vars(optimizer).pop("_loaded_state", vars(optimizer)["state"])
        vars(optimizer)["state"] = state
        state.clear()
        state.update(given)


def _gather_state(_: Optimizer, saved: dict[str, Any]) -> None:
    saved["state"] = {
        key: own.copy() if isinstance(own, ParameterState) else own for key, own in saved["state"].items()
    }


def _load_state(optimizer: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
    """Keeps the state from torch, which would round it to the dtype of the parameters."""
    if (state := state_of_plugin(optimizer)) is None:
        return saved
    groups = zip(saved["param_groups"], optimizer.param_groups, strict=False)
    parameters = {key: p for theirs, own in groups for key, p in zip(theirs["params"], own["params"], strict=False)}
    loaded = {parameters.get(key, key): own for key, own in saved["state"].items()}
    for parameter, own in loaded.items():
        _check_fit(state[parameter], own)
    vars(optimizer)["_loaded_state"] = loaded
    return saved | {"state": {}}


def _check_fit(state: object, given: Mapping[str, Any]) -> None:
    for key, slot in state._slots.items() if isinstance(state, ParameterState) and given else ():
        if key != "step" and (key not in given or (given[key] is not None and given[key].numel() != slot.numel())):
            raise InputError(
                f'the state to load has no "{key}" of the shape {tuple(slot.shape)}; load one of the same optimizer '
                "and parameters"
            )
