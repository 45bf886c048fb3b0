"""Adds the state of the Python objects to the engine's checkpoints, as attachments. docs/formats.md describes them."""

import argparse
import io
import os
import pickle
import sys
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch

from drawbar import _C
from drawbar._checkpoint.files import Folder
from drawbar._config.resolved import DeepSpeedConfig
from drawbar._engine.model import Model
from drawbar._errors import InputError
from drawbar._optim.foreign import ForeignOptimizer
from drawbar._optim.param_groups import LiveGroups
from drawbar._optim.schedules import Schedule
from drawbar._parallel.distributed import from_all_ranks

FORMAT = 1
CLIENT_STATE = "python.client_state"
ENGINE_STATE = "python.engine"
OPTIMIZER_STATE = "python.optimizer"
FIX = "pass those classes to torch.serialization.add_safe_globals before loading"


@dataclass
class Checkpoints:
    model: Model
    config: DeepSpeedConfig
    groups: LiveGroups | None
    foreign: ForeignOptimizer | None

    def save(
        self,
        engine: _C.Engine,
        folder: Folder,
        tag: object,
        scheduler: Any,
        client_state: dict[str, Any],
        keep: int,
        excludes_frozen: bool,
        becomes_latest: bool,
    ) -> str:
        if not folder:
            raise InputError("save_checkpoint needs a folder as `save_dir`")
        engine.wait_for_ranks()
        name = self._agreed_tag(tag)
        self.model.refuse_new_parameters()
        self.model.follow_new_buffers()
        if self.groups:
            self.groups.send_changes(engine)
        parts, common = self.foreign.save() if self.foreign else ([], {})
        values = dict(zip(self._state_names(bool(self.foreign and self.foreign.couples_tensors)), parts, strict=True))
        # As in DeepSpeed, each rank has its own client state at stage 3.
        if _C.rank() == 0 or self.config.zero_optimization_stage == 3:
            values[_own_client_state()] = client_state
        if _C.rank() == 0:
            values[ENGINE_STATE] = {
                "format": FORMAT,
                "optimizer": self.foreign.name if self.foreign else None,
                "couples_tensors": self.foreign is not None and self.foreign.couples_tensors,
                "optimizer_common": common,
                "options": self.groups.changes if self.groups else [],
                "scheduler": scheduler.state_dict() if hasattr(scheduler, "state_dict") else None,
                "extra_state": self.model.extra_state(),
                "new_buffers": self.model.new_buffers(),
            }
        packed = {name: _pack(value) for name, value in values.items()}
        return str(engine.save_checkpoint(os.fspath(folder), name, keep, packed, excludes_frozen, becomes_latest))

    def load(
        self,
        engine: _C.Engine,
        folder: Folder,
        options: _C.LoadOptions,
        scheduler: Any,
        with_scheduler: bool,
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
            *(self._state_names(True) + self._state_names(False) if with_state else []),
        ]
        options.allows_other_batch = True
        if (loaded := engine.load_checkpoint(os.fspath(folder), options, read)) is None:
            _C.note(f"{folder}: it holds no checkpoint, so nothing is loaded")
            return None, None
        # A C++ program's checkpoint has no Python state.
        saved = found.get(ENGINE_STATE, {})
        self.model.set_extra_state(saved.get("extra_state", {}))
        self.model.set_new_buffers(saved.get("new_buffers", {}), engine.device())
        if with_state and self.foreign:
            # The state has the form that it was saved in, whatever this run knows of the optimizer.
            parts = [found.get(name) for name in self._state_names(saved["couples_tensors"])]
            self.foreign.load(parts, saved["optimizer_common"], saved["couples_tensors"])
        if not options.weights_only and self.groups:
            fits = with_scheduler and len(saved.get("options", [])) == len(self.groups.changes)
            self.groups.restore(engine, saved["options"] if fits else self.groups.changes)
        if not options.weights_only and with_scheduler:
            _resume_scheduler(scheduler, engine, saved)
        return str(loaded), found.get(_own_client_state(), found.get(CLIENT_STATE, {}))

    def _agreed_tag(self, tag: object) -> str:
        tags = from_all_ranks("" if tag is None else str(tag))
        validation = self.config.get("checkpoint.tag_validation", "warn") if len(set(tags)) > 1 else "ignore"
        if validation == "fail":
            raise InputError(f"the ranks give the tags {sorted(set(tags))}; give all the same")
        if validation == "warn":
            _C.warn("the ranks give different tags, and the checkpoint gets that of rank 0")
        return tags[0]

    def _state_names(self, is_one_part: bool) -> list[str]:
        if not self.foreign or not self.foreign.owned:
            return []
        if is_one_part:
            return [OPTIMIZER_STATE]
        return [f"{OPTIMIZER_STATE}.{self.model.names[id(p)]}" for p in self.foreign.owned]

    def _why_refused(self, saved: dict[str, Any], resumes: bool) -> str:
        if saved.get("format", FORMAT) > FORMAT:
            return "a later Drawbar has written it; upgrade this one"
        fix = "; use what was saved, or pass load_module_only=True"
        theirs, own = saved.get("optimizer"), self.foreign.name if self.foreign else None
        if resumes and theirs != own:
            return f"its optimizer is {theirs or 'a plugin'}, and this run's is {own or 'a plugin'}{fix}"
        if resumes and saved and self.groups and len(saved["options"]) != len(self.groups.changes):
            return f"its optimizer has {len(saved['options'])} groups, and this run's {len(self.groups.changes)}{fix}"
        return ""


def _resume_scheduler(scheduler: Any, engine: _C.Engine, saved: dict[str, Any]) -> None:
    if saved.get("scheduler") and scheduler is not None:
        scheduler.load_state_dict(saved["scheduler"])
    # Where the C++ engine has run the config's scheduler, its state follows from the steps and the groups' options.
    elif isinstance(scheduler, Schedule):
        updates = engine.steps() - engine.skipped_steps()
        rates = {number: own["lr"] for number, own in enumerate(saved.get("options", [])) if "lr" in own}
        scheduler.load_state_dict({"last_batch_iteration": updates - 1, "changed_rates": rates})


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
