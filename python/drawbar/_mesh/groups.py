"""The mesh as process groups of torch, for the program's own collectives. DeepSpeed calls such an object an `mpu`."""

import functools
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from drawbar import _C
from drawbar._errors import InputError
from drawbar._mesh.mesh import ASKED_TENSOR_SIZE, Shape
from drawbar._mesh.sequence import OwnPieces


class MeshGroups:
    """It has `get_AXIS_parallel_group`, `_rank` and `_world_size` for the axes data, sequence, and tensor or model."""

    def __init__(self, sequence: int, tensor: int, own_pieces: OwnPieces | None = None) -> None:
        """All ranks call."""
        if sequence < 1 or dist.get_world_size() % (sequence * tensor):
            raise InputError(
                f"a sequence-parallel size of {sequence} and a tensor-parallel size of {tensor} do not divide the "
                f"{dist.get_world_size()} ranks; change one of them"
            )
        self.sequence, self.tensor, self.own_pieces = sequence, tensor, own_pieces
        data, along_sequence, along_tensor = _groups(dist.group.WORLD, sequence, tensor)
        axes = {"data": data, "sequence": along_sequence, **dict.fromkeys(["model", "tensor_model"], along_tensor)}
        for axis, group in axes.items():
            values = {"group": group, "rank": dist.get_rank(group), "world_size": dist.get_world_size(group)}
            for name, value in values.items():
                setattr(self, f"get_{axis}_parallel_{name}", lambda value=value: value)


def complete_config(config: _C.Config, model: nn.Module, mpu: Any, is_under_accelerate: bool) -> None:
    """Writes the sizes that the program has given in DeepSpeed's calls into the config, which must not differ."""
    asked = {"tensor_parallel.autotp_size": getattr(model, ASKED_TENSOR_SIZE, None)}
    if isinstance(mpu, MeshGroups):
        asked = {"tensor_parallel.autotp_size": mpu.tensor, "sequence_parallel_size": mpu.sequence}
    shape = Shape.of(config)
    for (key, size), written in zip(asked.items(), (shape.tensor, shape.sequence), strict=False):
        if size and written not in (1, size):
            raise InputError(
                f'"{key}" is {written}, but the program has asked for {size}; make them equal, and with both keys give '
                "register_with_transformers the model that tp_model_init has returned"
            )
        if size and size > 1:
            config.set(key, str(size))
    # Accelerate and Trainer count a sample once for each rank that gets it.
    if is_under_accelerate and Shape.of(config).ranks_per_sample > 1:
        config.set("train_batch_size", "null")


@functools.lru_cache(maxsize=4)
def _groups(_world: object, sequence: int, tensor: int) -> list[Any]:
    ranks = torch.arange(dist.get_world_size()).view(-1, sequence, tensor)
    lines = (ranks.movedim(axis, -1).flatten(0, 1).tolist() for axis in range(3))
    return [dist.new_subgroups_by_enumeration(members)[0] for members in lines]
