"""Adds the state of the Python objects to the engine's checkpoints, as attachments. docs/formats.md describes them."""

import argparse
import io
import pickle
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from drawbar import _C
from drawbar._foreign import ForeignOptimizer
from drawbar._model import Model
from drawbar._param_groups import LiveGroups

FORMAT = 1
CLIENT_STATE = "python.client_state"
ENGINE_STATE = "python.engine"
OPTIMIZER_STATE = "python.optimizer"
FIX = "pass those classes to torch.serialization.add_safe_globals before loading"


@dataclass
class Checkpoints:
    model: Model
    groups: LiveGroups | None
    foreign: ForeignOptimizer | None
    scheduler: Any
    # As DeepSpeed: saves within a step and over another run, has a folder for each tag, and resumes with another batch.
    is_lenient: bool = False
    keeps_each_ranks_state: bool = False  # its client state

    def save(
        self, engine: _C.Engine, folder: str, tag: str, client_state: dict[str, Any], keep: int, excludes_frozen: bool
    ) -> str:
        self.model.refuse_new_parameters()
        self.model.follow_new_buffers()
        if self.groups:
            self.groups.send_changes(engine)
        parts, common = self.foreign.save() if self.foreign else ([], {})
        values = dict(zip(self._state_names(), parts, strict=True))
        if _C.rank() == 0 or self.keeps_each_ranks_state:
            values[_own_client_state()] = client_state
        if _C.rank() == 0:
            values[ENGINE_STATE] = {
                "format": FORMAT,
                "optimizer": self.foreign.name if self.foreign else None,
                "couples_tensors": self.foreign is not None and self.foreign.couples_tensors,
                "optimizer_common": common,
                "options": self.groups.changes if self.groups else [],
                "scheduler": self.scheduler.state_dict() if hasattr(self.scheduler, "state_dict") else None,
                "extra_state": self.model.extra_state(),
                "new_buffers": self.model.new_buffers(),
            }
        packed = {name: _pack(value) for name, value in values.items()}
        return str(engine.save_checkpoint(folder, tag, keep, packed, excludes_frozen, self.is_lenient))

    def load(
        self, engine: _C.Engine, folder: str, options: _C.LoadOptions, with_scheduler: bool
    ) -> tuple[str | None, dict[str, Any] | None]:
        options.weights_only = options.weights_only or self.groups is None
        with_state = not options.weights_only and not options.restarts_optimizer
        found: dict[str, Any] = {}

        def read(attachments: Mapping[str, bytes]) -> str:
            for name, packed in attachments.items():
                try:
                    with torch.serialization.safe_globals(_also_safe()):
                        found[name] = torch.load(io.BytesIO(packed), map_location="cpu", weights_only=True)
                except pickle.UnpicklingError as error:
                    return f'"{name}" holds {_unsafe_classes_in(packed) or error}; if you trust it, {FIX}'
            return self._why_refused(found.get(ENGINE_STATE, {}), with_state)

        self.model.follow_new_buffers()
        if self.groups:
            self.groups.send_changes(engine)
        options.attachments = [
            ENGINE_STATE,
            CLIENT_STATE,
            _own_client_state(),
            *(self._state_names() if with_state else []),
        ]
        options.allows_other_batch = self.is_lenient
        if (loaded := engine.load_checkpoint(folder, options, read)) is None:
            return None, None
        # A C++ program's checkpoint has none of this.
        saved = found.get(ENGINE_STATE, {})
        self.model.set_extra_state(saved.get("extra_state", {}))
        self.model.set_new_buffers(saved.get("new_buffers", {}), engine.device())
        if with_state and self.foreign:
            self.foreign.load([found.get(name) for name in self._state_names()], saved["optimizer_common"])
        if not options.weights_only and self.groups:
            fits = with_scheduler and len(saved.get("options", [])) == len(self.groups.changes)
            self.groups.restore(engine, saved["options"] if fits else self.groups.changes)
        if not options.weights_only and with_scheduler and saved.get("scheduler") and self.scheduler is not None:
            self.scheduler.load_state_dict(saved["scheduler"])
        return str(loaded), found.get(_own_client_state(), found.get(CLIENT_STATE, {}))

    def _state_names(self) -> list[str]:
        if not self.foreign or not self.foreign.owned:
            return []
        if self.foreign.couples_tensors:
            return [OPTIMIZER_STATE]
        return [f"{OPTIMIZER_STATE}.{self.model.names[id(p)]}" for p in self.foreign.owned]

    def _why_refused(self, saved: dict[str, Any], resumes: bool) -> str:
        if saved.get("format", FORMAT) > FORMAT:
            return "a later Drawbar has written it; upgrade this one"
        fix = "; use what was saved, or pass load_module_only=True"
        theirs, own = saved.get("optimizer"), self.foreign.name if self.foreign else None
        if resumes and theirs != own:
            return f"its optimizer is {theirs or 'a plugin'}, and this run's is {own or 'a plugin'}{fix}"
        if resumes and self.foreign and saved["couples_tensors"] != self.foreign.couples_tensors:
            return f"its optimizer has couples_tensors = {saved['couples_tensors']}{fix}"
        if resumes and saved and self.groups and len(saved["options"]) != len(self.groups.changes):
            return f"its optimizer has {len(saved['options'])} groups, and this run's {len(self.groups.changes)}{fix}"
        return ""


def _own_client_state() -> str:
    return f"{CLIENT_STATE}.{_C.rank()}" if _C.rank() > 0 else CLIENT_STATE


def _also_safe() -> list[Any]:
    """Schedulers and client states often hold numpy's numbers. Its arrays of objects stay out."""
    if (numpy := sys.modules.get("numpy")) is None:
        return [argparse.Namespace]
    makers = [numpy.float64().__reduce__()[0], numpy.zeros(0).__reduce__()[0], numpy.dtype, numpy.ndarray]
    return [argparse.Namespace, *makers, *{type(numpy.dtype(code)) for code in "?bBhHiIlLefd"}]


def _pack(value: Any) -> bytes:
    file = io.BytesIO()
    torch.save(value, file)
    if unsafe := _unsafe_classes_in(packed := file.getvalue()):
        _C.warn(f"the checkpoint holds {unsafe}; save plain values, or {FIX}")
    return packed


def _unsafe_classes_in(packed: bytes) -> str:
    with torch.serialization.safe_globals(_also_safe()):
        return ", ".join(sorted(torch.serialization.get_unsafe_globals_in_checkpoint(io.BytesIO(packed))))
