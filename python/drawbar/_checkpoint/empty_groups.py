"""Fits a torch scheduler's state to an optimizer with or without its empty groups.

DeepSpeed removes those groups, and Drawbar keeps them. Trainer has one whenever no trained parameter is spared the
weight decay, as with LoRA.
"""

from collections.abc import Callable
from typing import Any

# Under these keys, torch's schedulers have a value for each group.
_PER_GROUP = {"base_lrs", "_last_lr", "lr_lambdas", "min_lrs", "max_lrs", "base_momentums", "max_momentums"}


def with_empty_groups(state: Any, is_filled: list[bool]) -> Any:
    """An empty group gets the first group's values, which then change no weight."""

    def widened(values: list[Any]) -> list[Any]:
        rest = iter(values)
        return (
            [next(rest) if filled else values[0] for filled in is_filled] if len(values) == sum(is_filled) else values
        )

    return _mapped(state, widened)


def without_empty_groups(state: Any, is_filled: list[bool]) -> Any:
    def narrowed(values: list[Any]) -> list[Any]:
        if len(values) != len(is_filled):
            return values
        return [value for value, filled in zip(values, is_filled, strict=True) if filled]

    return _mapped(state, narrowed)


def _mapped(state: Any, change: Callable[[list[Any]], list[Any]]) -> Any:
    """A scheduler's state may hold those of others."""
    if type(state) is list:
        return [_mapped(one, change) for one in state]
    if type(state) is not dict:
        return state
    return {
        key: change(one) if key in _PER_GROUP and isinstance(one, list) else _mapped(one, change)
        for key, one in state.items()
    }
