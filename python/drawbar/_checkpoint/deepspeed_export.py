"""Writes a checkpoint in DeepSpeed's universal form, one tensor at a time."""

import json
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from drawbar import _C
from drawbar._checkpoint import pickles
from drawbar._checkpoint.deepspeed_checkpoint import EXTRA_STATE, OWN_KEYS, SCHEMAS
from drawbar._checkpoint.deepspeed_files import MODEL_FILE, UNIVERSAL_FILE
from drawbar._checkpoint.empty_groups import without_empty_groups
from drawbar._checkpoint.files import sync_tree
from drawbar._checkpoint.opened import OpenedCheckpoint
from drawbar._engine.model import OUTSIDE_PREFIX
from drawbar._errors import InputError

# DeepSpeed asks only that a checkpoint names a version, and that it is not a very old one.
VERSION = "0.16.0"

# By one of these files, a folder is known as that of one save of Trainer's or Accelerate's.
CLIENT_FILES = "trainer_state.json", "random_states_0.pkl"
SCHEDULER_FILES = "scheduler.pt", "scheduler.bin"

_NOT_PER_ELEMENT = 'DeepSpeed loads only state that has a value for each element, unlike "{}"'


def export_for_deepspeed(source: Path, out: Path) -> None:
    if out.exists() and (not out.is_dir() or any(out.iterdir())):
        raise InputError(f"{out}: it exists and is not an empty folder; name another")
    export, out = _Export(OpenedCheckpoint(source)), out.resolve()
    around = source.resolve().parent
    has_client_files = any((around / name).exists() for name in CLIENT_FILES)
    others = [one for one in around.iterdir() if has_client_files and not _C.belongs_to_checkpoints(one)]
    draft, tag = out.with_name(f"{out.name}.{secrets.token_hex(4)}.part"), f"global_step{export.info.step}"
    try:
        for name, value in export.files():
            (file := draft / tag / name).parent.mkdir(parents=True, exist_ok=True)
            with file.open("wb") as opened:
                pickles.save(value, opened)
        # With only the second file, a job that lacks "load_universal" would silently start anew.
        for name in "latest", "latest_universal":
            (draft / name).write_text(tag)
        for other in others:
            (shutil.copytree if other.is_dir() else shutil.copyfile)(other, draft / other.name)
        for file in filter(Path.exists, (draft / name for name in SCHEDULER_FILES)):
            pickles.save(without_empty_groups(pickles.load(file.read_bytes()), export.is_filled), file)
        sync_tree(draft)
        draft.replace(out)
    finally:
        shutil.rmtree(draft, ignore_errors=True)
    _C.note(f'exported step {export.info.step} to {out}; DeepSpeed needs "checkpoint": {{"load_universal": true}}')


class _Export:
    def __init__(self, opened: OpenedCheckpoint) -> None:
        self._opened, self._weights, self._saved = opened, opened.weights, opened.engine_state()
        self.info = self._weights.info()
        self._updates = self.info.step - self.info.skipped_steps
        self._entries = {entry.names[0]: entry for entry in self._weights.entries()}
        self._refuse_what_deepspeed_lacks()
        self._groups = self._find_groups()
        self.is_filled = [bool(names) for names in self._saved.get("groups", [])]
        self._trained = {name for _, names in self._groups for name in names}
        self._whole_state = opened.optimizer_state() if self._saved.get("couples_tensors") else None

    def files(self) -> Iterator[tuple[str, Any]]:
        yield MODEL_FILE, self._model_states()
        yield UNIVERSAL_FILE, self._optimizer_state()
        for name, entry in self._entries.items():
            if name in self._trained or entry.is_frozen:
                values = self._weights.read(entry, entry.type if entry.is_frozen else torch.float32)
                yield f"zero/{name}/fp32.pt", {"param": values}
            for key, value in self._state_of(entry) if name in self._trained else ():
                yield f"zero/{name}/{key}.pt", value if key == "step" else {"param": value}

    def _refuse(self, fault: str) -> None:
        raise InputError(f"{self.info.folder}: {fault}; export only its weights, without --format deepspeed")

    def _refuse_what_deepspeed_lacks(self) -> None:
        if self._saved.get("has_experts") or '"has_experts"' in self.info.user_json:
            self._refuse("DeepSpeed's universal form has no place for the experts of an MoE layer")
        if self._saved.get("extra_state"):
            _C.warn("DeepSpeed does not load the modules' extra state from this form, so it starts anew there")
        if (theirs := self._opened.deepspeed) and not theirs.has_named_state:
            self._refuse("it was saved without ZeRO, so its optimizer's state has no names")
        for name, entry in self._entries.items():
            if theirs and (keys := theirs.tensors[name].scalars.keys() - {"step"}):
                self._refuse(_NOT_PER_ELEMENT.format(min(keys)))
            if not theirs and entry.slots and SCHEMAS.get(entry.schema) != set(entry.slots):
                self._refuse(f'DeepSpeed has no optimizer with state of the kind "{entry.schema}"')
            if not entry.shape and entry.slots:
                _C.warn(f'below stage 3, DeepSpeed may fail to load "{name}", since that has no dimension')
            if name.startswith(OUTSIDE_PREFIX):
                self._refuse("its optimizer trains a tensor outside the model, which DeepSpeed cannot load")
            if "/" in name or name in ("", ".", ".."):
                self._refuse(f"no folder can have the name of the parameter {name!r}")

    def _find_groups(self) -> list[tuple[dict[str, Any], list[str]]]:
        """Returns each group's changed options and its trained parameters. DeepSpeed drops a group that has none."""
        trained = dict.fromkeys(name for name, entry in self._entries.items() if not entry.is_frozen)
        if "groups" in self._saved:
            groups = [[name for name in names if name in trained] for names in self._saved["groups"]]
            # DeepSpeed's scheduler sets its first rate when it is built, and none when it is loaded.
            scheduled = self._saved.get("scheduled") or [{}] * len(groups)
            merged = [now | changed for now, changed in zip(scheduled, self._saved["options"], strict=True)]
            return [group for group in zip(merged, groups, strict=True) if group[1]]
        # Where the groups are not known, DeepSpeed can make its own from any that have the same options.
        options = self._saved.get("options") or [{}]
        if any(own != options[0] for own in options) or self._saved.get("couples_tensors"):
            raise InputError(f"{self.info.folder}: it does not list each group's parameters; load it and save it again")
        has_state = any(entry.slots for entry in self._entries.values())
        return [(options[0], [name]) for name in trained if self._entries[name].slots or not has_state]

    def _state_of(self, entry: _C.CheckpointEntry) -> Iterator[tuple[str, Tensor]]:
        if not self._saved.get("optimizer"):
            yield from ((slot, self._weights.read_state(entry, slot)) for slot in entry.slots)
            if entry.slots:
                yield "step", torch.tensor(float(self._updates - entry.missed_updates))
            return
        name = entry.names[0]
        if self._whole_state:
            state = self._whole_state["state"].get([n for names in self._saved["groups"] for n in names].index(name))
        else:
            state = self._opened.optimizer_state(name).get("state")
        for key, value in (state or {}).items():
            if key != "step" and not (
                isinstance(value, Tensor) and list(value.shape) == entry.shape and key.isidentifier()
            ):
                self._refuse(_NOT_PER_ELEMENT.format(key))
            yield key, value

    def _model_states(self) -> dict[str, Any]:
        entries, weights, saved = self._entries, self._weights, self._saved
        buffers = [entry for name, entry in entries.items() if name not in self._trained and not entry.is_frozen]
        module = {name: weights.read(entry, entry.type) for entry in buffers for name in entry.names}
        module |= saved.get("new_buffers", {})
        client_state = self._opened.client_state()
        if hidden := sorted(OWN_KEYS & client_state.keys()):
            _C.warn(f"DeepSpeed has its own use for the keys {hidden}, so they are left out of the client state")
        return client_state | {
            "module": module
            | {f"{n}.{EXTRA_STATE}".lstrip("."): one for n, one in saved.get("extra_state", {}).items()},
            "buffer_names": list(module),
            "optimizer": None,
            "param_shapes": [{name: torch.Size(entries[name].shape) for name in names} for _, names in self._groups],
            "frozen_param_shapes": {name: torch.Size(one.shape) for name, one in entries.items() if one.is_frozen},
            "shared_params": {alias: name for name, entry in entries.items() for alias in entry.names[1:]},
            "lr_scheduler": without_empty_groups(saved.get("scheduler"), self.is_filled)
            or {"last_batch_iteration": self._updates - 1},
            "sparse_tensor_module_names": set(),
            "global_steps": self.info.step,
            "skipped_steps": self.info.skipped_steps,
            "global_samples": self.info.step * self.info.global_batch_size,
            "dp_world_size": 1,
            "mp_world_size": 1,
            "ds_version": VERSION,
            "universal_checkpoint_info": {"universal_checkpoint_version": 0.2},
        }

    def _optimizer_state(self) -> dict[str, Any]:
        groups = [
            {key: tuple(value) if isinstance(value, list) else value for key, value in options.items()}
            | {"params": [n]}
            for n, (options, _) in enumerate(self._groups)
        ]
        names = [names for _, names in self._groups]
        return {"param_groups": groups, "param_group_param_names": names, "ds_version": VERSION, **self._loss_scaler()}

    def _loss_scaler(self) -> dict[str, Any]:
        precision = json.loads(self.info.precision)
        if self._opened.deepspeed:
            return self._opened.deepspeed.loss_scaler_entries()
        options = precision.get("params", {})
        if precision["type"] != "fp16" or options["loss_scale"] > 0:
            return {}
        scale, hysteresis_left, clean_steps, _ = self.info.precision_state
        kind = pickles.inert_class("deepspeed.runtime.fp16.loss_scaler.DynamicLossScaler")
        scaler = kind.__new__(kind)
        vars(scaler).update(
            cur_scale=scale,
            cur_iter=self.info.step,
            last_overflow_iter=self.info.step - int(clean_steps) - 1,
            cur_hysteresis=int(hysteresis_left),
            scale_factor=2.0,
            scale_window=options["loss_scale_window"],
            min_scale=options["min_loss_scale"],
            delayed_shift=options["hysteresis"],
            consecutive_hysteresis=options["consecutive_hysteresis"],
            raise_error_at_min_scale=True,
            dynamic=True,
            dtype=torch.float16,
        )
        return {"loss_scaler": scaler, "dynamic_loss_scale": True}
