"""Runs a torch optimizer that has no plugin. Each rank steps it on the parameters that it owns."""

import weakref
from collections.abc import Callable
from typing import Any

from torch import Tensor, optim

from drawbar import _C
from drawbar._errors import Error, InputError
from drawbar._optim.coupling import couples_tensors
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

    def attach(self, engine: _C.Engine, sharded: ShardedModel | None, sparse_tables: set[Tensor]) -> None:
        """Learns which parameters this rank owns. All ranks call."""
        self._sparse_tables = sparse_tables
        self._engine, self._sharded, self.owned = weakref.ref(engine), sharded, engine.owned_parameters()
        if _C.world_size() > 1:
            where = (
                "is on rank 0, since it may couple its tensors" if self.couples_tensors else "is spread over the ranks"
            )
            _C.note(f"the optimizer {self.name} runs in Python, and its state {where}")
        if self.optimizer.state:
            self._on_masters(self._take_up_state)
        # In train() and eval(), a schedule-free optimizer moves the weights by its state.
        for name in "train", "eval":
            if method := getattr(type(self.optimizer), name, None):
                setattr(self.optimizer, name, lambda method=method: self._on_masters(lambda: method(self.optimizer)))

    def step(self) -> None:
        # The engine's sums are dense, and the optimizer expects what autograd would have given it.
        for table in filter(self._sparse_tables.__contains__, self.owned):
            if table.grad is not None:
                table.grad = table.grad.to_sparse(1)
        if self.owned:
            self._unguarded(self.optimizer.step)

    def state_of(self, parameter: Tensor, key: str) -> Any:
        """Returns one entry of the state, from the rank that owns the parameter. All ranks call."""
        own = self.optimizer.state.get(parameter, {})
        for found in from_all_ranks([own[key]] if key in own else []):
            if found:
                return found[0]
        raise Error(f'the parameter has no optimizer state "{key}"')

    def save(self) -> tuple[list[Any], dict[str, Any]]:
        """Returns the state in parts that other ranks can load: this rank's, and what every rank needs.

        If the optimizer couples its tensors, one part has it all. Else each owned parameter has one, with its group.
        """
        if self.couples_tensors:
            return [self.optimizer.state_dict()] if self.owned else [], {}
        saved = self.optimizer.state_dict()
        places = self._places_in(saved)
        parts = [
            {"state": saved["state"].get(places[p][0]), "group": places[p][1] | {"params": []}} for p in self.owned
        ]
        return parts, saved | {
            "state": {key: value for key, value in saved["state"].items() if not isinstance(key, int)}
        }

    def load(self, parts: list[Any], common: dict[str, Any]) -> None:
        """Loads what `save` returned, on all ranks. A part is None for a parameter that was not trained."""
        if self.couples_tensors:
            return self._on_masters(lambda: [self.optimizer.load_state_dict(whole) for whole in parts])
        places = self._places_in(common)
        for parameter, part in zip(self.owned, parts, strict=True):
            index, group = places[parameter]
            group.update(part["group"] if part else {}, params=group["params"])
            if part and part["state"] is not None:
                common["state"][index] = part["state"]
        self._on_masters(lambda: self.optimizer.load_state_dict(common))

    def _take_up_state(self) -> None:
        """Keeps this rank's part of the state from before the engine, in the masters' dtype and on their device."""
        owned = set(self.owned)
        for key in list(self.optimizer.state):
            if isinstance(key, Tensor) and key.requires_grad and key not in owned:
                del self.optimizer.state[key]
        if owned:
            self.optimizer.load_state_dict(self.optimizer.state_dict())

    def _places_in(self, saved: dict[str, Any]) -> dict[Tensor, tuple[int, dict[str, Any]]]:
        return {
            parameter: (index, packed)
            for group, packed in zip(self.optimizer.param_groups, saved["param_groups"], strict=True)
            for parameter, index in zip(group["params"], packed["params"], strict=True)
        }

    def _on_masters(self, work: Callable[[], object]) -> None:
        if engine := self._engine():
            engine.with_masters(lambda: self._unguarded(work))
        else:
            raise Error("the engine is gone, and each rank has only a part of this optimizer's state; make a new one")

    def _unguarded(self, work: Callable[[], object]) -> None:
        if self._sharded:
            self._sharded.unguard(self.owned)
        try:
            work()
        finally:
            if self._sharded:
                self._sharded.guard(self.owned)
