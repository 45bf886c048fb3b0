"""Finds each parameter's optimizer state in a checkpoint of DeepSpeed's without ZeRO, which has no names for it.

As in torch, the state goes by the order of the optimizer's parameters, so only the job that loads it can tell.
"""

import itertools
import math
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor

from drawbar._checkpoint.deepspeed_files import DeepSpeedFiles
from drawbar._checkpoint.deepspeed_layouts import VALUES, FlatGroup, Options, Stored, group_with
from drawbar._errors import InputError


class Member(NamedTuple):
    """A parameter of the loading job's optimizer."""

    name: str
    is_trained: bool
    group: int = 0
    aliases: tuple[str, ...] = ()  # the other names of a tied weight


def optimizer_of(files: DeepSpeedFiles, ep_rank: int = 0) -> Options:
    if "num_experts" not in files.model():
        return files.model().get("optimizer") or {}
    return files.load(f"expp_rank_{ep_rank}_mp_rank_00_optim_states.pt")["optimizer"] or {}


def of_stage_0(
    files: DeepSpeedFiles, members: list[Member], weights: dict[str, Stored], layers: dict[str, int]
) -> dict[str, Stored]:
    """`weights` has the module's own, and `layers` the number of experts under each prefix, by Drawbar's names."""
    ep_size = max(1, len(list(files.folder.glob("expp_rank_*_optim_states.pt"))))
    found: dict[str, Stored] = {}
    for ep_rank in range(ep_size):
        saved = optimizer_of(files, ep_rank)
        base = saved.get("optimizer_state_dict", saved)
        order = _with_experts_of(members, layers, ep_rank, ep_size, any("moe" in g for g in base["param_groups"]))
        # Whether frozen parameters count depends on the job and on DeepSpeed's release.
        for names in [one.name for one in order if one.is_trained], [one.name for one in order]:
            states = list(_states(saved, base, [weights[name] for name in names if name in weights]))
            if len(states) == len(names) and all(states):
                found |= {name: state for name, state in zip(names, states, strict=True) if state}
                break
        else:
            raise InputError(
                f"{files.folder}: its optimizer's state does not fit this optimizer's parameters; give them in the "
                "order and the groups that were saved, or pass load_optimizer_states=False"
            )
    frozen = {one.name for one in members if not one.is_trained}
    return {name: state for name, state in found.items() if name not in frozen}


def _with_experts_of(
    members: list[Member], layers: dict[str, int], ep_rank: int, ep_size: int, experts_come_last: bool
) -> list[Member]:
    """Puts the experts that one of DeepSpeed's ranks had in the place of this rank's."""

    def layer_of(member: Member) -> str:
        return next((prefix for prefix in layers if member.name.startswith(prefix)), "")

    order: list[Member] = []
    members = sorted(members, key=lambda one: experts_come_last and bool(layer_of(one)))
    for (_, prefix), run in itertools.groupby(members, lambda one: (one.group, layer_of(one))):
        if not prefix:
            order += run
            continue
        within = {re.sub(r"^\d+", "", one.name.removeprefix(prefix)): one.is_trained for one in run}
        count = layers[prefix] // ep_size
        for expert in range(ep_rank * count, (ep_rank + 1) * count):
            order += [Member(f"{prefix}{expert}{rest}", is_trained) for rest, is_trained in within.items()]
    return order


def _states(saved: Options, base: Options, weights: list[Stored]) -> Iterator[Stored | None]:
    """Gives the saved state of each weight in turn, or None where it does not fit."""
    if "fp32_groups_flat" in saved:
        rest = iter(weights)
        for flat, options in zip(saved["fp32_groups_flat"], base["param_groups"], strict=True):
            group, start = FlatGroup([flat], [base["state"].get(options["params"][0], {})], options), 0
            while start < flat.numel():
                if (weight := next(rest, None)) is None:
                    yield None
                    return
                yield _if_master_of(weight, group.consecutive(start, weight.shape))
                start += math.prod(weight.shape)
        return
    indices = [index for group in base["param_groups"] for index in group["params"]]
    if len(indices) != len(weights):
        return
    masters = (
        itertools.chain(*saved["fp32_groups"]) if "fp32_groups" in saved else (w.parts[VALUES][0] for w in weights)
    )
    for index, master, weight in zip(indices, masters, weights, strict=True):
        state: dict[str, Any] = {key: value for key, value in base["state"].get(index, {}).items() if value is not None}
        slots = {key: [one] for key, one in state.items() if isinstance(one, Tensor) and one.shape == master.shape}
        slots.pop("step", None)
        scalars = {key: value for key, value in state.items() if key not in slots}
        is_misplaced = any(key.startswith(("exp_avg", "momentum", "sum")) for key in scalars) and not slots
        stored = Stored(weight.shape, {VALUES: [master]} | slots, scalars, group_with(index, base))
        yield None if is_misplaced else _if_master_of(weight, stored)


def _if_master_of(weight: Stored, state: Stored) -> Stored | None:
    """A 16-bit weight is its master, rounded. Its first elements are enough to tell one parameter from another."""
    own = weight.parts[VALUES][0]
    master = torch.cat([part.reshape(-1)[:64] for part in state.parts[VALUES]] or [own.new_empty(0)])[:64]
    is_whole = sum(part.numel() for part in state.parts[VALUES]) == own.numel()
    return state if is_whole and master.to(own.dtype).allclose(own.reshape(-1)[:64], 0, 0, equal_nan=True) else None
