"""Adds the state of the Python objects to the engine's checkpoints, as attachments. docs/formats.md describes them."""

import contextlib
import itertools
import os
import pickle
from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from drawbar import _C
from drawbar._checkpoint import decoupled, pickles
from drawbar._checkpoint.deepspeed_checkpoint import DeepSpeedCheckpoint
from drawbar._checkpoint.deepspeed_unnamed import Member
from drawbar._checkpoint.empty_groups import with_empty_groups
from drawbar._checkpoint.files import Folder
from drawbar._config.resolved import DeepSpeedConfig
from drawbar._engine.model import Model
from drawbar._errors import Error, InputError
from drawbar._optim.grouping import Grouping
from drawbar._optim.schedules import Schedule
from drawbar._parallel.agreement import on_all_ranks

FORMAT = 1
CLIENT_STATE = "python.client_state"
ENGINE_STATE = "python.engine"
OPTIMIZER_STATE = "python.optimizer"


@dataclass
class Checkpoints:
    model: Model
    config: DeepSpeedConfig
    grouping: Grouping
    is_half_stepped: bool = False  # the weights have had an update that the scheduler has not followed
    under_way: _C.Checkpoint | None = None  # a decoupled save
    _is_blocking: bool = False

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
        packed: dict[str, bytes] = {}

        def prepare() -> str:
            if not folder:
                raise InputError("save_checkpoint needs a folder as `save_dir`")
            if self.is_half_stepped:
                raise Error("a step was interrupted before its scheduler, so nothing is saved; load a checkpoint")
            self._follow_model(engine)
            self.model.refuse_new_parameters()
            packed.update({name: _pack(value) for name, value in self._attachments(scheduler, client_state).items()})
            return "" if tag is None else str(tag)

        self.wait(engine)
        name = self._agreed_tag(on_all_ranks(engine, "save_checkpoint", prepare))
        options = keep, packed, excludes_frozen, becomes_latest, self._is_blocking
        saved = engine.save_checkpoint(os.fspath(folder), name, *options)
        if saved.is_decoupled():
            decoupled.watch(saved)
            self.under_way = saved
        return str(saved.folder)

    @contextlib.contextmanager
    def blocking(self) -> Iterator[None]:
        """Within this, saves wait for their files, whatever the config says."""
        self._is_blocking = True
        try:
            yield
        finally:
            self._is_blocking = False

    def wait(self, engine: _C.Engine) -> None:
        if self.under_way:
            decoupled.forget(self.under_way)
            self.under_way = None
            engine.wait_for_checkpoint()

    def open_if_of_deepspeed(
        self, engine: _C.Engine, folder: Folder, options: _C.LoadOptions
    ) -> DeepSpeedCheckpoint | None:
        """If the checkpoint to load is DeepSpeed's, this opens it and puts it into the options."""
        self.wait(engine)
        options.weights_only = options.weights_only or self.grouping.live is None
        if (source := engine.locate_checkpoint(os.fspath(folder), options)) is None:
            return None
        opened: list[DeepSpeedCheckpoint] = []

        def open_it(source: Path) -> None:
            if not _C.is_checkpoint_of_deepspeed(source):
                return
            wanted = None if options.weights_only or options.restarts_optimizer else self._members()
            opened.append(theirs := DeepSpeedCheckpoint(source, wanted, _C.rank(), _C.world_size()))
            # Before its first update, an optimizer of DeepSpeed's has no state.
            options.restarts_optimizer |= theirs.steps == theirs.skipped_steps and not theirs.has_state()
            options.set_foreign(theirs.native(with_state=self.grouping.foreign is None))

        on_all_ranks(engine, "load_checkpoint", lambda: open_it(source))
        return opened[0] if opened else None

    def load(
        self,
        engine: _C.Engine,
        folder: Folder,
        options: _C.LoadOptions,
        theirs: DeepSpeedCheckpoint | None,
        scheduler: Any,
        with_scheduler: bool,
    ) -> tuple[str | None, dict[str, Any] | None]:
        foreign, groups = self.grouping.foreign, self.grouping.live
        with_state = not options.weights_only and not options.restarts_optimizer
        found = self._attachments_from(theirs, with_state) if theirs else {}

        def read(attachments: Mapping[str, bytes]) -> str:
            for name, packed in attachments.items():
                try:
                    found[name] = pickles.load(packed)
                except (pickle.UnpicklingError, TypeError, ValueError, AttributeError):
                    fault = f'"{name}" holds {", ".join(pickles.untrusted_classes_in(packed))}, and cannot be read'
                    if not options.weights_only:
                        return f"{fault}; if you trust it, {pickles.FIX}, or pass load_module_only=True"
                    _C.warn(f"{fault}, so it is left out")
            if theirs and with_state and foreign and not theirs.is_state_per_element():
                return "its optimizer has state for whole flat buffers; pass load_optimizer_states=False"
            return self._why_refused(found, with_state, not options.weights_only and with_scheduler)

        self._follow_model(engine)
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
        if with_state and foreign:
            # The state has the form that it was saved in, whatever this run knows of the optimizer.
            parts = [found.get(name) for name in self._state_names(saved["couples_tensors"])]
            foreign.load(parts, saved["optimizer_common"], saved["couples_tensors"])
        if not options.weights_only and groups:
            fits = with_scheduler and len(saved.get("options", [])) == len(groups.changes)
            groups.restore(engine, saved["options"] if fits else groups.changes)
            self.is_half_stepped = False
        if not options.weights_only and with_scheduler:
            _resume_scheduler(scheduler, engine, saved)
        client_state = found.get(_own_client_state(), found.get(CLIENT_STATE, {}))
        if inert := pickles.inert_classes_in(client_state):
            _C.warn(
                f"in the client state, objects of {inert} have only their attributes; if you trust them, {pickles.FIX}"
            )
        return str(loaded), client_state

    def with_own_groups(self, scheduler_state: Any) -> Any:
        return with_empty_groups(scheduler_state, [bool(names) for names in self._group_names()])

    def _follow_model(self, engine: _C.Engine) -> None:
        self.model.follow_new_buffers()
        if self.grouping.live:
            self.grouping.live.send_changes(engine)

    def _members(self) -> list[Member]:
        names = defaultdict(list)
        for name, tensor in (self.model.tensors() | self.model.outside).items():
            names[id(tensor)].append(name)
        groups = enumerate(tensors for tensors, _, _ in self.grouping.groups)
        return [
            Member(names[id(p)][0], p.requires_grad, n, tuple(names[id(p)][1:])) for n, group in groups for p in group
        ]

    def _group_names(self) -> list[list[str]]:
        groups = self.grouping.optimizer.param_groups if self.grouping.optimizer else []
        return [[self.model.names[id(p)] for p in group["params"]] for group in groups]

    def _attachments(self, scheduler: Any, client_state: dict[str, Any]) -> dict[str, Any]:
        foreign, groups = self.grouping.foreign, self.grouping.live
        parts, common = foreign.save() if foreign else ([], {})
        values = dict(zip(self._state_names(bool(foreign and foreign.couples_tensors)), parts, strict=True))
        # As in DeepSpeed, each rank has its own client state at stage 3.
        if _C.rank() == 0 or self.config.zero_optimization_stage == 3:
            values[_own_client_state()] = client_state
        if _C.rank() == 0:
            values[ENGINE_STATE] = {
                "format": FORMAT,
                "optimizer": foreign.name if foreign else None,
                "couples_tensors": foreign is not None and foreign.couples_tensors,
                "optimizer_common": common,
                "options": groups.changes if groups else [],
                "scheduled": groups.scheduled() if groups and scheduler is not None else [],
                "groups": self._group_names(),
                "has_experts": self.model.has_experts(),
                "scheduler": scheduler.state_dict() if hasattr(scheduler, "state_dict") else None,
                "extra_state": self.model.extra_state(),
                "new_buffers": self.model.new_buffers(),
            }
        return values

    def _attachments_from(self, theirs: DeepSpeedCheckpoint, with_state: bool) -> dict[str, Any]:
        """Returns the attachments that this job would have saved. Groups are matched by their parameters."""
        foreign, groups = self.grouping.foreign, self.grouping.live
        numbers = itertools.count()  # DeepSpeed has left out the empty groups
        options = [theirs.options_of(names, next(numbers)) if names else {} for names in self._group_names()]
        saved = theirs.engine_state() | {"options": groups.differences_from(options) if groups else []}
        saved["scheduler"] = self.with_own_groups(saved["scheduler"])
        values: dict[str, Any] = {CLIENT_STATE: theirs.client_state(), ENGINE_STATE: saved}
        if foreign and with_state:
            saved |= {"optimizer": foreign.name, "couples_tensors": False, "optimizer_common": foreign.blank(options)}
            for parameter, key in zip(foreign.owned, self._state_names(False), strict=True):
                values[key] = {"state": theirs.state_of(self.model.names[id(parameter)]), "group": {}}
        return values

    def _agreed_tag(self, tags: list[str]) -> str:
        validation = self.config.get("checkpoint.tag_validation", "warn") if len(set(tags)) > 1 else "ignore"
        if validation == "fail":
            raise InputError(f"the ranks give the tags {sorted(set(tags))}; give all the same")
        if validation == "warn":
            _C.warn("the ranks give different tags, and the checkpoint gets that of rank 0")
        return tags[0]

    def _state_names(self, is_one_part: bool) -> list[str]:
        if not (foreign := self.grouping.foreign) or not foreign.owned:
            return []
        if is_one_part:
            return [OPTIMIZER_STATE]
        return [f"{OPTIMIZER_STATE}.{self.model.names[id(p)]}" for p in foreign.owned]

    def _why_refused(self, found: dict[str, Any], with_state: bool, with_scheduler: bool) -> str:
        saved, foreign, groups = found.get(ENGINE_STATE, {}), self.grouping.foreign, self.grouping.live
        if saved.get("format", FORMAT) > FORMAT:
            return "a later Drawbar has written it; upgrade this one"
        needed = [saved.get("extra_state"), saved.get("scheduler") if with_scheduler else None]
        if with_state:
            needed += [saved.get("optimizer_common"), *(found[key] for key in found if key.startswith(OPTIMIZER_STATE))]
        if inert := pickles.inert_classes_in(needed):
            return f"the state of its optimizer, scheduler or modules holds {inert}; if you trust it, {pickles.FIX}"
        fix = "; use what was saved, or pass load_module_only=True"
        theirs, own = saved.get("optimizer"), foreign.name if foreign else None
        if with_state and theirs != own:
            return f"its optimizer is {theirs or 'a plugin'}, and this run's is {own or 'a plugin'}{fix}"
        if with_state and saved and groups and len(saved["options"]) != len(groups.changes):
            return f"its optimizer has {len(saved['options'])} groups, and this run's {len(groups.changes)}{fix}"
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


def _pack(value: Any) -> bytes:
    if untrusted := pickles.untrusted_classes_in(packed := pickles.pack(value)):
        _C.warn(f"the checkpoint holds {', '.join(untrusted)}; save plain values, or {pickles.FIX}")
    return packed
