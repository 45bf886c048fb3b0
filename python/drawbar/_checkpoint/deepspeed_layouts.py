"""Finds each parameter's master weight and optimizer state in the flat buffers of DeepSpeed's ZeRO stages.

Nothing is read here: each result is a list of views into mapped files.
"""

import dataclasses
import itertools
import math
import re
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor

from drawbar._checkpoint.deepspeed_files import UNIVERSAL_FILE, DeepSpeedFiles
from drawbar._errors import InputError

VALUES = ""
LOCAL_EXPERT = re.compile(r"(.*deepspeed_experts\.)(\d+)(\..*)")

Shape = Sequence[int]
Options = dict[str, Any]


@dataclasses.dataclass
class Stored:
    shape: Shape
    parts: dict[str, list[Tensor]]  # for the values and each slot of optimizer state: its elements, in order
    scalars: dict[str, Any] = dataclasses.field(default_factory=dict)  # the rest of its state, such as "step"
    group: Options | None = None
    is_frozen: bool = False

    @property
    def slots(self) -> dict[str, list[Tensor]]:
        return {slot: parts for slot, parts in self.parts.items() if slot != VALUES}


class FlatGroup:
    """One flat fp32 buffer of the optimizer's, with its state, as the ranks that share it have saved it."""

    def __init__(self, masters: list[Tensor], states: list[Options], options: Options) -> None:
        if len(steps := {int(state.get("step", 0)) for state in states}) > 1:
            raise ValueError(f"the ranks' files are of the steps {sorted(steps)}, as after a save that was cut short")
        slots = [key for key, value in states[0].items() if _is_per_element(value, masters[0])]
        self._buffers = {VALUES: masters} | {key: [state[key] for state in states] for key in slots}
        self._scalars = {key: value for key, value in states[0].items() if key not in slots and value is not None}
        self._options = options

    def consecutive(self, start: int, shape: Shape) -> Stored:
        """Below stage 3, the ranks' partitions are pieces of one buffer, in which each parameter is whole."""
        count = math.prod(shape)
        parts = {slot: list(_cut(buffers, start, count)) for slot, buffers in self._buffers.items()}
        return Stored(shape, parts, self._scalars, self._options)

    def interleaved(self, start: int, shape: Shape) -> Stored:
        """At stage 3, each rank's partition has a shard of each parameter, from `start` on."""
        parts = {slot: shards([one[start:] for one in buffers], shape) for slot, buffers in self._buffers.items()}
        return Stored(shape, parts, self._scalars, self._options)


def shards(padded: list[Tensor], shape: Shape) -> list[Tensor]:
    """Cuts the padding off the ranks' equal shards of one parameter."""
    count = math.prod(shape)
    size = math.ceil(count / len(padded))
    return [shard.view(-1)[: max(0, min(size, count - rank * size))] for rank, shard in enumerate(padded)]


def of_zero(files: DeepSpeedFiles, module_shapes: dict[str, Shape]) -> dict[str, Stored]:
    first = files.optimizer(0)
    counts = first["partition_count"]
    if "fp32_flat_groups" in first:
        return _of_stage_3(files, counts)
    ranks = [files.optimizer(rank) for rank in range(files.model()["dp_world_size"])]
    config = files.model().get("ds_config")
    is_data_first = isinstance(config, dict) and config.get("use_data_before_expert_parallelism", False)
    groups = files.model().get("param_shapes") or _mapped_shapes(ranks, module_shapes)
    if not files.model().get("param_shapes") and re.search("round_robin_gradients.: True", str(config)):
        raise InputError(f'{files.folder}: with "round_robin_gradients", it does not say where each parameter lies')
    found: dict[str, Stored] = {}
    for number, shapes in enumerate(groups):
        # A group of experts is a different buffer on each expert-parallel rank.
        ep_size = len(ranks) // counts[number]
        paddings = first.get("param_alignment_paddings", {number: [0] * len(shapes)})[number]
        for ep_rank in range(ep_size):
            sharers = ranks[ep_rank * counts[number] :][: counts[number]] if is_data_first else ranks[ep_rank::ep_size]
            masters = [one["single_partition_of_fp32_groups"][number] for one in sharers]
            states, options = zip(*(_partition_state(one, number) for one in sharers), strict=True)
            group, start = FlatGroup(masters, list(states), options[0]), 0
            for (name, shape), padding in zip(shapes.items(), paddings, strict=True):
                found[_global_name(name, ep_rank, groups)] = group.consecutive(start, shape)
                start += math.prod(shape) + padding
    return found


def _of_stage_3(files: DeepSpeedFiles, count: int) -> dict[str, Stored]:
    if files.has("offloaded_tensors"):
        raise InputError(
            f"{files.folder}: its optimizer was on NVMe, and Drawbar does not read DeepSpeed's swap files; take the "
            "weights with DeepSpeed's save_16bit_model"
        )
    ranks = [files.optimizer(rank) for rank in range(count)]
    found = {}
    for number, shapes in enumerate(files.model()["param_shapes"]):
        states = [one["optimizer_state_dict"]["state"].get(number, {}) for one in ranks]
        options = group_with(number, ranks[0]["optimizer_state_dict"])
        group, start = FlatGroup([one["fp32_flat_groups"][number] for one in ranks], states, options), 0
        for name, shape in shapes.items():
            found[name] = group.interleaved(start, shape)
            start += math.ceil(math.prod(shape) / count)
    return found


def of_universal(files: DeepSpeedFiles) -> dict[str, Stored]:
    """There each parameter has a folder, with a file for its master and for each slot."""
    common = files.load(UNIVERSAL_FILE)
    of_stage_3 = common.get("optimizer_state_dict")
    found = {}
    for number, shapes in enumerate(files.model()["param_shapes"]):
        options = group_with(number, of_stage_3) if of_stage_3 else common["param_groups"][number]
        # Each parameter of a group must have the files that any other has.
        keys = {file.stem for name in shapes for file in (files.folder / "zero" / name).glob("*.pt")} | {"fp32"}
        for name, shape in shapes.items():
            found[name] = stored = universal_parameter(files, name, shape, keys)
            stored.group = options
            if of_stage_3 and "step" in (state := of_stage_3["state"].get(number, {})):
                stored.scalars["step"] = state["step"]
    return found


def universal_parameter(files: DeepSpeedFiles, name: str, shape: Shape, keys: set[str]) -> Stored:
    saved = {key: files.load(f"zero/{name}/{key}.pt") for key in keys}
    # A tensor that comes in a dict has its whole shape, also if it was cut over tensor-parallel ranks.
    whole = saved["fp32"]["param"].shape if isinstance(saved["fp32"], dict) else shape
    values = {key: one["param"] if isinstance(one, dict) else one for key, one in saved.items()}
    parts = {VALUES if key == "fp32" else key: [one] for key, one in values.items() if key != "step"}
    return Stored(whole, parts, {"step": values["step"]} if "step" in values else {})


def group_with(index: int, state_dict: Options) -> Options:
    """Returns the options of the group that has this index among its "params"."""
    return next((group for group in state_dict["param_groups"] if index in group["params"]), {})


def _partition_state(saved: Options, number: int) -> tuple[Options, Options]:
    """Returns the state of one group's partition, and that group's options."""
    base = saved["base_optimizer_state"]
    if isinstance(base, list):  # the config had "elastic_checkpoint"
        return base[number], {"step": saved.get("base_optimizer_state_step")}
    options = base["param_groups"][number]
    return base["state"].get(options["params"][0], {}), options


def _mapped_shapes(ranks: list[Options], module_shapes: dict[str, Shape]) -> list[dict[str, Shape]]:
    """For a model with experts, earlier releases list only which parameters each rank's partitions touch."""
    by_group = zip(*(one["param_slice_mappings"] for one in ranks), strict=True)
    return [{name: module_shapes[name] for name in itertools.chain(*mappings)} for mappings in by_group]


def _global_name(name: str, ep_rank: int, groups: list[dict[str, Shape]]) -> str:
    """Each rank numbers its own experts from 0."""
    if not ep_rank or not (expert := LOCAL_EXPERT.fullmatch(name)):
        return name
    others = map(LOCAL_EXPERT.fullmatch, itertools.chain(*groups))
    local_count = len({other[2] for other in others if other and other[1] == expert[1]})
    return f"{expert[1]}{ep_rank * local_count + int(expert[2])}{expert[3]}"


def _is_per_element(value: object, master: Tensor) -> bool:
    return isinstance(value, Tensor) and value.dim() > 0 and value.numel() >= master.numel()


def _cut(buffers: list[Tensor], start: int, count: int) -> Iterator[Tensor]:
    for buffer in buffers:
        if count > 0 and start < buffer.numel():
            yield (part := buffer.view(-1)[start : start + count])
            count -= part.numel()
        start = max(0, start - buffer.numel())
