"""Opens a checkpoint that DeepSpeed has written, in the form that the C++ engine loads and exports."""

import hashlib
import json
import math
import os
import re
from collections import Counter
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from drawbar import _C
from drawbar._checkpoint import deepspeed_layouts as layouts
from drawbar._checkpoint import deepspeed_unnamed as unnamed
from drawbar._checkpoint.deepspeed_files import UNIVERSAL_FILE, DeepSpeedFiles
from drawbar._checkpoint.deepspeed_layouts import VALUES, Options, Stored
from drawbar._engine.model import plain_name
from drawbar._errors import InputError

# The state schemas of the optimizer plugins that DeepSpeed has too, with their slots.
SCHEMAS = {
    "adam/1": {"exp_avg", "exp_avg_sq"},
    "lion/1": {"exp_avg"},
    "sgd/1": {"momentum_buffer"},
    "adagrad/1": {"sum"},
}

# DeepSpeed keeps the client state in one dict with these keys of its own.
OWN_KEYS = {
    *("module", "buffer_names", "optimizer", "param_shapes", "frozen_param_shapes", "frozen_param_fragments"),
    *("shared_params", "lr_scheduler", "data_sampler", "random_ltd", "sparse_tensor_module_names", "skipped_steps"),
    *("global_steps", "global_samples", "dp_world_size", "mp_world_size", "ds_config", "ds_version", "num_experts"),
    *("universal_checkpoint_info", "checkpoint_parallel_dimensions", "ds_autoep_layers"),
}
EXTRA_STATE = "_extra_state"


def own_name(name: str) -> str:
    """DeepSpeed's MoE layer has more levels than Drawbar's."""
    name = name.replace("deepspeed_moe.gate.wg.", "gate.").replace("deepspeed_moe.experts.deepspeed_", "")
    return plain_name(name)


class DeepSpeedCheckpoint:
    def __init__(
        self, folder: Path, members: list[unnamed.Member] | None = None, rank: int = 0, ranks: int = 1
    ) -> None:
        """Each of the `ranks` verifies its share of the files. Without ZeRO, the optimizer's state needs `members`."""
        self._files = files = DeepSpeedFiles(folder)
        files.verify(rank, ranks)
        with files.as_damage():
            self._model = model = files.model()
            self._refuse_other_layouts()
            self.steps, self.skipped_steps = int(model["global_steps"]), int(model["skipped_steps"])
            self.samples = int(model.get("global_samples", 0))
            self.has_named_state = self._finds_named_state(is_wanted=members is not None)
            self.has_experts = "num_experts" in model
            self._aliases = {own_name(a): own_name(b) for a, b in dict(model.get("shared_params") or {}).items()}
            self.tensors = self._find_tensors(members)
            self._scaler = self._find_loss_scaler()
            self._warn_of_other_steps()
            self._client_rank = rank if files.has_file_per_rank and ranks == model["dp_world_size"] else 0

    def native(self, with_state: bool = True) -> _C.ForeignCheckpoint:
        with self._files.as_damage():
            foreign = _C.ForeignCheckpoint()
            self._describe_run(foreign.info)
            self._add_tensors(foreign, with_state)
            return foreign

    def _describe_run(self, info: _C.CheckpointInfo) -> None:
        folder = self._files.folder
        info.folder, info.step, info.skipped_steps = folder, self.steps, self.skipped_steps
        info.run = "deepspeed-" + hashlib.sha256(os.fsencode(folder.resolve().parent)).hexdigest()[:16]
        info.global_batch_size = self.samples // self.steps if self.steps and self.samples % self.steps == 0 else 0
        info.precision, info.precision_state = json.dumps({"type": "fp16" if self._scaler else ""}), self._scaler

    def _add_tensors(self, foreign: _C.ForeignCheckpoint, with_state: bool) -> None:
        names = {name: [name] for name in self.tensors}
        for alias, name in self._aliases.items():
            names.get(name, []).append(alias)
        for name, stored in self.tensors.items():
            missed = self.steps - self.skipped_steps - self.updates_of(stored)
            foreign.add_tensor(names[name], list(stored.shape), stored.is_frozen, missed)
            slots = self._slots_of(stored) if with_state else {}
            schema = next((kind for kind, known in SCHEMAS.items() if known == slots.keys()), "+".join(sorted(slots)))
            for slot, parts in {VALUES: stored.parts[VALUES], **slots}.items():
                first = 0
                for part in parts:
                    foreign.add_piece(name, slot, schema if slot else "", first, part, True)
                    first += part.numel()

    def stored_as(self, name: str) -> Stored | None:
        return self.tensors.get(self._aliases.get(name, name))

    def options_of(self, names: list[str], number: int) -> Options:
        """Returns the options of the group that had the first of these parameters, or else of that number's."""
        groups = (stored.group for stored in map(self.stored_as, names) if stored and stored.group)
        unmatched = {} if self.has_named_state else self._common_state()
        by_number = unmatched.get("optimizer_state_dict", unmatched).get("param_groups", [])[number : number + 1]
        found: Options = next(groups, by_number[0] if by_number else {})
        return {key: _copied(value) for key, value in found.items() if key not in ("params", "param_names")}

    def has_state(self) -> bool:
        return any(stored.slots or stored.scalars for stored in self.tensors.values())

    def updates_of(self, stored: Stored) -> int:
        count = stored.scalars.get("step", (stored.group or {}).get("step"))
        return self.steps - self.skipped_steps if count is None else int(count)

    def state_of(self, name: str) -> Options | None:
        """Reads a parameter's whole state, as a torch optimizer has it."""
        if (stored := self.stored_as(name)) is None or stored.group is None:
            return None
        whole = {
            slot: torch.cat([p.reshape(-1) for p in parts]).view(*stored.shape, 1)[..., 0]
            for slot, parts in stored.slots.items()
        }
        return (whole | _copied(stored.scalars)) or None

    def is_state_per_element(self) -> bool:
        """False if an optimizer has kept something for a whole flat buffer, which no single parameter can take over."""
        values = (value for stored in self.tensors.values() for value in stored.scalars.values())
        return not self.has_named_state or not any(isinstance(one, Tensor) and one.numel() > 1 for one in values)

    def client_state(self) -> dict[str, Any]:
        saved = self._files.model(self._client_rank)
        return {key: _copied(value) for key, value in saved.items() if key not in OWN_KEYS}

    def engine_state(self) -> dict[str, Any]:
        """Returns what a checkpoint of Drawbar's has as the attachment python.engine."""
        groups: dict[int, tuple[Options, list[str]]] = {}
        for name, stored in self.tensors.items():
            if stored.group is not None:
                groups.setdefault(id(stored.group), (stored.group, []))[1].append(name)
        extra = {key: value for key, value in self._model["module"].items() if key.endswith(EXTRA_STATE)}
        return {
            "options": [{key: _copied(own[key]) for key in own if key != "params"} for own, _ in groups.values()],
            "groups": [names for _, names in groups.values()],
            "scheduler": _copied(self._model.get("lr_scheduler")),
            "extra_state": {own_name(key)[: -len(EXTRA_STATE) - 1]: _copied(value) for key, value in extra.items()},
            "has_experts": self.has_experts,
        }

    def loss_scaler_entries(self) -> Options:
        return {key: value for key, value in self._common_state().items() if "loss_scale" in key}

    def _warn_of_other_steps(self) -> None:
        counts = {self.updates_of(stored) for stored in self.tensors.values() if stored.group is not None}
        if counts and (updates := self.steps - self.skipped_steps) not in counts:
            _C.warn(
                f"{self._files.folder}: its optimizer has made {max(counts)} updates, and its run {updates}; unless "
                "the optimizer has been started anew, its files are of different saves"
            )

    def _refuse_other_layouts(self) -> None:
        is_cut = (
            self._model["mp_world_size"] > 1 or self._model["module"] is None or self._model.get("ds_autoep_layers")
        )
        if is_cut and not self._files.is_universal:
            raise InputError(
                f"{self._files.folder}: its model is cut by tensor, pipeline or automatic expert parallelism; convert "
                "it with DeepSpeed's ds_to_universal first"
            )
        self._model["module"] = self._model["module"] or {}

    def _finds_named_state(self, is_wanted: bool) -> bool:
        """Below stage 3, the module's own weights are there even if the optimizer's files have been deleted."""
        files = self._files
        if files.has_partitions() or files.is_universal or files.has_file_per_rank:
            return True
        if not is_wanted and self._model.get("param_shapes"):
            _C.warn(f"{files.folder}: it has no files of its optimizer, so the weights are those that the module had")
        return is_wanted and bool(self._model.get("param_shapes"))

    def _find_tensors(self, members: list[unnamed.Member] | None) -> dict[str, Stored]:
        files = self._files
        of_module = self._of_module()
        tensors = {own_name(name): stored for name, stored in of_module.items()}
        if self._model.get("shared_params") is None and not files.has_file_per_rank:
            self._find_ties(tensors, members or [])
        if self.has_named_state:
            shapes = {name: stored.shape for name, stored in of_module.items()}
            trained = layouts.of_universal(files) if files.is_universal else layouts.of_zero(files, shapes)
            trained = {own_name(name): stored for name, stored in trained.items()}
        else:
            has_state = members is not None and unnamed.optimizer_of(files)
            trained = unnamed.of_stage_0(files, members or [], tensors, _layers_in(of_module)) if has_state else {}
            trained = {self._aliases.get(name, name): stored for name, stored in trained.items()}
        buffers = set(map(own_name, self._model.get("buffer_names") or ()))
        for name, stored in tensors.items():
            stored.is_frozen = bool(trained) and name not in buffers
        tensors |= trained
        self._aliases = {alias: name for alias, name in self._aliases.items() if name in tensors}
        for name, stored in tensors.items():
            if any(sum(part.numel() for part in parts) != math.prod(stored.shape) for parts in stored.parts.values()):
                raise ValueError(f'they do not hold each element of "{name}" once')
        return {name: stored for name, stored in tensors.items() if name not in self._aliases}

    def _of_module(self) -> dict[str, Stored]:
        """Returns the tensors as the module had them. Trained ones have their masters elsewhere."""
        files, model = self._files, self._model
        state = {name: one for name, one in model["module"].items() if not name.endswith(EXTRA_STATE)}
        for layer, count in enumerate(model.get("num_experts", ())):
            for expert in range(count):
                state |= files.load(f"layer_{layer}_expert_{expert}_mp_rank_00_model_states.pt")
        if files.has_file_per_rank:
            state = {name: state[name] for name in model["buffer_names"]}
        found = {name: Stored(one.shape, {VALUES: [one]}) for name, one in state.items()}
        for name, shape in (model.get("frozen_param_shapes") or {}).items():
            if files.has_file_per_rank:
                count = self._model["dp_world_size"] if files.is_universal else files.optimizer(0)["partition_count"]
                padded = [files.model(rank)["frozen_param_fragments"][name] for rank in range(count)]
                found[name] = Stored(shape, {VALUES: layouts.shards(padded, shape)})
            elif name not in found and files.is_universal:
                found[name] = layouts.universal_parameter(files, name, shape, {"fp32"})
        return found

    def _find_ties(self, tensors: dict[str, Stored], members: list[unnamed.Member]) -> None:
        """Where DeepSpeed does not list the tied weights, they are known by their memory."""
        first: dict[object, str] = {}
        for name, stored in tensors.items():
            values = stored.parts[VALUES][0]
            place = values.data_ptr(), values.shape, values.stride()
            if values.numel() > 0 and first.setdefault(place, name) != name:
                self._aliases[name] = first[place]
        # A model with experts is saved as copies, which are one weight if they are equal and the job has them tied.
        for name, alias in ((one.name, alias) for one in members for alias in one.aliases if self.has_experts):
            if {name, alias} <= tensors.keys() and tensors[name].parts[VALUES][0].equal(
                tensors[alias].parts[VALUES][0]
            ):
                self._aliases[alias] = name

    def _slots_of(self, stored: Stored) -> dict[str, list[Tensor]]:
        slots = stored.slots
        # DeepSpeed's Adagrad for CPUs has Adam's name for its sum of squares.
        is_adagrad = slots.keys() == {"exp_avg_sq"} and not re.search("beta|alpha", " ".join(stored.group or ()))
        return {"sum": slots["exp_avg_sq"]} if is_adagrad else slots

    def _common_state(self) -> Options:
        """Returns what DeepSpeed's wrapper of the optimizer has saved on the first rank."""
        files = self._files
        if not self.has_named_state:
            return unnamed.optimizer_of(files) if not self.has_experts or any(files.folder.glob("expp_*")) else {}
        return dict(files.load(UNIVERSAL_FILE)) if files.is_universal else files.optimizer(0)

    def _find_loss_scaler(self) -> list[float]:
        """Returns the state of a dynamic loss scale, as the plugin fp16 keeps it."""
        saved = self._common_state()
        if not saved.get("dynamic_loss_scale"):
            return []
        scaler = vars(saved["loss_scaler"]) if "loss_scaler" in saved else saved
        clean_steps = scaler["cur_iter"] - scaler["last_overflow_iter"] - 1
        return [float(value) for value in (scaler["cur_scale"], scaler.get("cur_hysteresis", 1), clean_steps, 0)]


def _layers_in(tensors: dict[str, Stored]) -> dict[str, int]:
    """Maps the prefix of each MoE layer's experts to their number."""
    experts = {found.group(1, 2) for name in tensors if (found := layouts.LOCAL_EXPERT.fullmatch(name))}
    return Counter(own_name(prefix) for prefix, _ in experts)


def _copied(value: Any) -> Any:
    """Nothing that outlives the load may be mapped from its files."""
    return pytree.tree_map_only(Tensor, Tensor.clone, value)
