"""Finds the engine that a parameter belongs to, for the calls that take only the parameter."""

import weakref
from typing import TYPE_CHECKING

from torch import Tensor

if TYPE_CHECKING:
    from drawbar._engine.engine import Engine

_engines: list["weakref.ref[Engine]"] = []


def register(engine: "Engine") -> None:
    _engines[:] = [*(reference for reference in _engines if reference()), weakref.ref(engine)]


def engine_of(parameter: Tensor) -> "Engine | None":
    """If several engines hold the parameter, returns the one that was made last."""
    alive = (engine for reference in reversed(_engines) if (engine := reference()) and engine._native_or_none)
    return next((engine for engine in alive if id(parameter) in engine._model.names), None)
