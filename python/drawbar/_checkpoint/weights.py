"""Puts the model's weights together as a state_dict on rank 0. All ranks call, and the others get None."""

import functools
import tempfile
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from drawbar import _C
from drawbar._checkpoint.files import Folder, replace_file
from drawbar._checkpoint.swapped_state import SwappedState
from drawbar._engine.dtypes import is_packed
from drawbar._engine.model import Model, plain_name

State = dict[str, Any]


def full_state_dict(
    model: Model, engine: _C.Engine, dtype: torch.dtype | None, store: Callable[[Tensor], Any] = lambda values: values
) -> State | None:
    """Each tensor is replaced by what `store` returns for it."""
    model.refuse_new_parameters()
    model.follow_new_buffers()
    state = {plain_name(key): value for key, value in model.module.state_dict(keep_vars=True).items()}
    # A module's hooks may have given its tensors other keys than their names.
    keys = defaultdict(list)
    for key, value in state.items():
        keys[id(value)].append(key)
    tensors = model.tensors()

    def keep(names: list[str], values: Tensor) -> None:
        # Another rank's expert is not in this rank's module.
        own = tensors.get(names[0], values)
        is_cast = not is_packed(own) and (own is values or isinstance(own, nn.Parameter))
        own_type = engine.compute_type() if own is values else own.dtype
        if _C.rank() == 0 and names[0] not in model.outside:
            kept = store(values.to("cpu", (dtype or own_type) if is_cast else None))
            state.update(dict.fromkeys(names if own is values else keys[id(own)], kept))

    engine.for_each_weight(keep)
    return state if _C.rank() == 0 else None


def consolidated_state_dict(model: Model, engine: _C.Engine, excludes_frozen: bool, folder: str | None) -> State | None:
    """With a `folder`, the tensors are mapped from a temporary file there."""
    if folder:
        return _swapped_state(model, engine, folder, excludes_frozen)[1]
    state = full_state_dict(model, engine, None)
    return state and without_frozen(model, state, excludes_frozen)


def save_for_torch(
    model: Model, engine: _C.Engine, folder: Folder, name: str, excludes_frozen: bool, is_spread: bool
) -> None:
    """Writes a file for torch.load. Unless the weights are spread over the ranks, rank 0 may call alone."""
    if is_spread:
        swapped, state = _swapped_state(model, engine, folder, excludes_frozen)
        if swapped and state is not None:
            replace_file(Path(folder, name), functools.partial(swapped.save, state))
        dist.barrier()
    elif _C.rank() == 0:
        Path(folder).mkdir(parents=True, exist_ok=True)
        state = without_frozen(model, model.module.state_dict(), excludes_frozen)
        replace_file(Path(folder, name), functools.partial(torch.save, state))


def without_frozen(model: Model, state: State, excludes_frozen: bool) -> State:
    named = model.module.named_parameters(remove_duplicate=False) if excludes_frozen else ()
    frozen = {name for name, parameter in named if not parameter.requires_grad}
    return {name: value for name, value in state.items() if name not in frozen}


def _swapped_state(
    model: Model, engine: _C.Engine, folder: Folder, excludes_frozen: bool
) -> tuple[SwappedState | None, State | None]:
    if _C.rank() != 0:
        return None, full_state_dict(model, engine, None)
    Path(folder).mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryFile(dir=folder) as file:
        swapped = SwappedState(file)
        state = full_state_dict(model, engine, None, swapped.add) or {}
        return swapped, swapped.mapped(without_frozen(model, state, excludes_frozen))
