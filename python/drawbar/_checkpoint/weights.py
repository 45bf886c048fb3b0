"""Puts the model's weights together as a state_dict on rank 0. All ranks call, and the others get None."""

import contextlib
import functools
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from drawbar import _C
from drawbar._checkpoint.files import Folder, replace_file
from drawbar._checkpoint.swapped_state import SwappedState
from drawbar._engine.dtypes import is_packed
from drawbar._engine.model import Model, plain_name
from drawbar._parallel.agreement import on_all_ranks

State = dict[str, Any]


@dataclass
class Gathering:
    model: Model
    engine: _C.Engine
    excludes_frozen: bool = False  # those parameters are then not even gathered
    watch: Callable[[Tensor, Tensor], None] | None = None  # on all ranks, it gets each tensor with its whole values

    def state_dict(
        self, dtype: torch.dtype | None = None, store: Callable[[Tensor], Any] = lambda values: values
    ) -> State | None:
        """Each tensor is replaced by what `store` returns for it."""
        model = self.model
        model.refuse_new_parameters()
        model.follow_new_buffers()
        state = {plain_name(key): value for key, value in model.module.state_dict(keep_vars=True).items()}
        # A module's hooks may have given its tensors other keys than their names.
        keys = defaultdict(list)
        for key, value in state.items():
            keys[id(value)].append(key)
        tensors = model.tensors()
        left_out: set[str] = set()
        if self.excludes_frozen:
            # A rank knows only its own experts, and all must leave out the same.
            frozen = [name for name, tensor in tensors.items() if model.is_frozen(tensor)]
            of_others = on_all_ranks(self.engine, "frozen experts", lambda: frozen) if model.has_experts() else []
            left_out.update(frozen, *of_others)
            state = {key: value for key, value in state.items() if not model.is_frozen(value)}

        def keep(names: list[str], values: Tensor) -> None:
            # Another rank's expert is not in this rank's module.
            own = tensors.get(names[0], values)
            is_cast = not is_packed(own) and (own is values or isinstance(own, nn.Parameter))
            own_type = self.engine.compute_type() if own is values else own.dtype
            if self.watch:
                self.watch(own, values)
            if _C.rank() != 0 or names[0] in model.outside or failures:
                return
            # The other ranks go on gathering, so a failure must wait until they are done.
            try:
                kept = store(values.to("cpu", (dtype or own_type) if is_cast else None))
                state.update(dict.fromkeys(names if own is values else keys[id(own)], kept))
            except Exception as failure:
                failures.append(failure)

        def raise_failure() -> None:
            if failures:
                raise failures.pop()

        failures: list[Exception] = []
        self.engine.for_each_weight(keep, left_out)
        on_all_ranks(self.engine, "gathering the weights", raise_failure)
        return state if _C.rank() == 0 else None

    def swapped(self, folder: Folder | None) -> tuple[SwappedState | None, State | None]:
        """Gathers into a temporary file in rank 0's folder, or without one into memory."""
        with contextlib.ExitStack() as files:
            swapped: SwappedState | None = None

            def open_file() -> None:
                nonlocal swapped
                if _C.rank() == 0 and folder is not None:
                    Path(folder).mkdir(parents=True, exist_ok=True)
                    swapped = SwappedState(files.enter_context(tempfile.TemporaryFile(buffering=0, dir=folder)))

            on_all_ranks(self.engine, "gathering the weights", open_file)
            if swapped is None:
                return None, self.state_dict()
            return swapped, swapped.mapped(self.state_dict(store=swapped.add) or {})


def folder_with_room(model: Model) -> str | None:
    """Returns the temporary folder, if that would still have room for the saved model beside a copy of its own."""
    folder = tempfile.gettempdir()
    return folder if shutil.disk_usage(folder).free > 3 * sum(one.nbytes for one in model.tensors().values()) else None


def save_for_torch(
    model: Model, engine: _C.Engine, folder: Folder, name: str, excludes_frozen: bool, is_spread: bool
) -> None:
    """Writes a file for torch.load. Unless the weights are spread over the ranks, rank 0 may call alone."""
    if is_spread:
        swapped, state = Gathering(model, engine, excludes_frozen).swapped(folder)

        def write() -> None:
            if swapped and state is not None:
                replace_file(Path(folder, name), functools.partial(swapped.save, state))

        on_all_ranks(engine, f"writing {name}", write)
    elif _C.rank() == 0:
        Path(folder).mkdir(parents=True, exist_ok=True)
        state = without_frozen(model, model.module.state_dict(), excludes_frozen)
        replace_file(Path(folder, name), functools.partial(torch.save, state))


def without_frozen(model: Model, state: State, excludes_frozen: bool) -> State:
    named = model.module.named_parameters(remove_duplicate=False) if excludes_frozen else ()
    frozen = {name for name, parameter in named if model.is_frozen(parameter)} | {
        *(model.scales if excludes_frozen else ())
    }
    return {name: value for name, value in state.items() if name not in frozen}
