"""Runs a torch optimizer that has no plugin. Each rank steps it on the parameters that it owns."""

import contextlib
import copy
import functools
import types
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from torch import Tensor, optim

from drawbar import _C
from drawbar._errors import Error, InputError
from drawbar._optim.coupling import couples_tensors
from drawbar._optim.plugin_state import PluginState
from drawbar._optim.spread_state import SpreadState
from drawbar._optim.stock import refuse_closure
from drawbar._parallel.distributed import from_all_ranks
from drawbar._zero.sharded import ShardedModel


class ForeignOptimizer:
    def __init__(self, optimizer: optim.Optimizer) -> None:
        if isinstance(optimizer, optim.LBFGS):
            raise InputError(
                "LBFGS evaluates the loss again within a step, which an engine cannot do; choose another optimizer"
            )
        self.optimizer = optimizer
        self.name = type(optimizer).__name__
        self.couples_tensors = couples_tensors(optimizer)
        self.owned: list[Tensor] = []
        self._sharded: ShardedModel | None = None
        self._is_running = False
        # An earlier engine may hold the state, and has put a `step` of its own before the optimizer's.
        state = vars(optimizer).get("state")
        self._was_spread = isinstance(state, SpreadState)
        if isinstance(state, PluginState | SpreadState):
            vars(optimizer)["state"] = state.own if isinstance(state, SpreadState) else copy.copy(state)
            vars(optimizer).pop("_plugin_state", None)
        self._own_step = vars(optimizer).setdefault("_own_step", optimizer.step)
        # A wrapper whose `state` is a property keeps showing only this rank's.
        is_spread = _C.world_size() > 1 and "state" in vars(optimizer)
        self._spread = SpreadState(vars(optimizer)["state"], self._ask, self._wait) if is_spread else None

    def attach(self, engine: _C.Engine, sharded: ShardedModel | None, sparse_tables: set[Tensor]) -> None:
        """Takes over the optimizer's state and methods. All ranks call."""
        optimizer = self.optimizer
        self._sparse_tables = sparse_tables
        self._engine, self._sharded, self.owned = weakref.ref(engine), sharded, engine.owned_parameters()
        if _C.world_size() > 1:
            where = (
                "is on rank 0, since it may couple its tensors" if self.couples_tensors else "is spread over the ranks"
            )
            _C.note(f"the optimizer {self.name} runs in Python, and its state {where}")
        if optimizer.state and not self._was_spread:
            self._on_masters(self._take_up_state)
        self.follow(engine)
        vars(optimizer)["load_state_dict"] = self._load_state_dict
        # In train() and eval(), a schedule-free optimizer moves the weights by its state.
        for name in "train", "eval":
            if method := getattr(type(self.optimizer), name, None):
                setattr(self.optimizer, name, lambda method=method: self._on_masters(lambda: method(self.optimizer)))

    def follow(self, engine: _C.Engine) -> None:
        """Learns which parameters this rank owns in the engine's plan. All ranks call."""
        self.owned = engine.owned_parameters()
        if self._spread is not None:
            self._spread.follow(
                [p for group in self.optimizer.param_groups for p in group["params"]], self._elsewhere()
            )
            vars(self.optimizer)["state"] = self._spread

    def step_through(self, engine_step: "weakref.WeakMethod[Callable[[], None]]") -> None:
        """Makes the optimizer's `step` the engine's, except when the engine calls it."""

        @functools.wraps(type(self.optimizer).step)
        def step(_: optim.Optimizer, *args: Any, **kwargs: Any) -> Any:
            if self._is_running or (through := engine_step()) is None:
                return self._own_step(*args, **kwargs)
            refuse_closure(*args, **kwargs)
            return through()

        # torch's schedulers look for their mark on the step that they have wrapped.
        vars(step).update(getattr(self._own_step, "__dict__", {}))
        vars(self.optimizer)["step"] = types.MethodType(step, self.optimizer)

    def answer(self, question: int) -> None:
        if self._spread is not None:
            self._spread.answer(question)

    def step(self) -> None:
        # The engine's sums are dense, and the optimizer expects what autograd would have given it.
        for table in filter(self._sparse_tables.__contains__, self.owned):
            if table.grad is not None:
                table.grad = table.grad.to_sparse(1)
        if self.owned:
            self._unguarded(self.optimizer.step)

    def state_of(self, parameter: Tensor, key: str) -> Any:
        """Returns one entry of the state, from the rank that owns the parameter. All ranks call."""
        own = self.own_state_of(parameter)
        for found in from_all_ranks([own[key]] if key in own else []):
            if found:
                return found[0]
        raise Error(f'the parameter has no optimizer state "{key}"')

    def own_state_of(self, parameter: Tensor) -> dict[str, Any]:
        with self.own_state():
            own: dict[str, Any] = self.optimizer.state.get(parameter, {})
            return own

    def save(self) -> tuple[list[Any], dict[str, Any]]:
        """Returns the state in parts that other ranks can load: this rank's, and what every rank needs.

        If the optimizer couples its tensors, one part has it all. Else each owned parameter has one, with its group.
        """
        with self.own_state():
            saved = self.optimizer.state_dict()
        if self.couples_tensors:
            return [saved] if self.owned else [], {}
        places = self._places_in(saved)
        parts = [{"state": saved["state"].get(places[p][0]), "group": _options_in(places[p][1])} for p in self.owned]
        return parts, saved | {
            "state": {key: value for key, value in saved["state"].items() if not isinstance(key, int)}
        }

    def blank(self, options: list[dict[str, Any]]) -> dict[str, Any]:
        """Returns a state_dict without any parameter's state, whose groups have these options over their own."""
        with self.own_state():
            groups = self.optimizer.state_dict()["param_groups"]
        return {"state": {}, "param_groups": [own | given for own, given in zip(groups, options, strict=True)]}

    def load(self, parts: list[Any], common: dict[str, Any], is_one_part: bool) -> None:
        """Loads what `save` returned, on all ranks. A part is None for a parameter that was not trained."""
        if is_one_part:
            return self._on_masters(lambda: self._take_up_state(*parts))
        places = self._places_in(common)
        for parameter, part in zip(self.owned, parts, strict=True):
            index, group = places[parameter]
            group.update(part["group"] if part else {}, params=group["params"])
            if part and part["state"] is not None:
                common["state"][index] = part["state"]
        self._on_masters(lambda: self.optimizer.load_state_dict(common))

    def _load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """On the masters, torch does not round the state to the model's dtype."""
        if self._is_running:
            return type(self.optimizer).load_state_dict(self.optimizer, state_dict)
        return self._on_masters(lambda: self._take_up_state(state_dict))

    def _take_up_state(self, whole: dict[str, Any] | None = None) -> None:
        """Keeps this rank's part of a whole state, or of the present one, in the masters' dtype and on their device."""
        if whole is not None:
            self.optimizer.load_state_dict(whole)
        for parameter in self._elsewhere():
            self.optimizer.state.pop(parameter, None)
        if self.owned and whole is None:
            self.optimizer.load_state_dict(self.optimizer.state_dict())

    def _elsewhere(self) -> set[Tensor]:
        """Returns the parameters that other ranks own."""
        return {p for group in self._live_engine().group_parameters() for p in group} - set(self.owned)

    def _ask(self, question: int) -> None:
        self._live_engine().ask_optimizer(question, "the optimizer's state")

    def _wait(self) -> None:
        if engine := self._engine():
            engine.wait_for_ranks()

    def _live_engine(self) -> _C.Engine:
        if engine := self._engine():
            return engine
        raise Error("the engine is gone, and each rank has only a part of this optimizer's state; make a new one")

    @contextlib.contextmanager
    def own_state(self) -> Iterator[None]:
        """Within this, the optimizer is as its class has made it, with this rank's state."""
        members, spread = vars(self.optimizer), self._spread if not self._is_running else None
        if spread is not None and members["state"] is spread:
            members["state"] = spread.own
        was_running, self._is_running = self._is_running, True
        try:
            yield
        finally:
            self._is_running = was_running
            if spread is not None:
                spread.own, members["state"] = members["state"], spread

    def _places_in(self, saved: dict[str, Any]) -> dict[Tensor, tuple[int, dict[str, Any]]]:
        return {
            parameter: (index, packed)
            for group, packed in zip(self.optimizer.param_groups, saved["param_groups"], strict=True)
            for parameter, index in zip(group["params"], packed["params"], strict=True)
        }

    def _on_masters(self, work: Callable[[], object]) -> None:
        self._live_engine().with_masters(lambda: self._unguarded(work))

    def _unguarded(self, work: Callable[[], object]) -> None:
        if self._sharded:
            self._sharded.unguard(self.owned)
        try:
            with self.own_state():
                work()
        finally:
            if self._sharded:
                self._sharded.guard(self.owned)


def _options_in(group: dict[str, Any]) -> dict[str, Any]:
    """Leaves out the lists with an entry for each parameter, which every parameter's part would repeat."""
    return {key: value for key, value in group.items() if key != "param_names"} | {"params": []}
