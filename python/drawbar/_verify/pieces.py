"""Lets one process repeat a forward in which each rank of a sequence group got a piece that the program had cut."""

import contextlib
import pickle
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from drawbar._mesh.mesh import Shape
from drawbar._mesh.sequence import INPUTS
from drawbar._verify.recorder import Call


def join_pieces(calls: list[list[Call]], shape: Shape) -> None:
    """Gives each rank's calls the whole sequences of its group. Their labels stay pieces."""
    for group in torch.arange(len(calls)).view(-1, shape.sequence, shape.tensor).mT.flatten(0, 1).tolist():
        for together in zip(*(calls[rank] for rank in group), strict=True):
            given = [pickle.loads(call.inputs) for call in together]
            named = [kwargs | dict(zip(["input_ids"], args, strict=False)) for args, kwargs in given]
            names = [name for name in INPUTS if named[0].get(name) is not None]
            whole, start = {name: torch.cat([one[name] for one in named], 1) for name in names}, 0
            for call, own in zip(together, named, strict=True):
                call.inputs, call.piece = pickle.dumps(((), own | whole)), slice(start, start + own[names[0]].shape[1])
                start = call.piece.stop


@contextlib.contextmanager
def cut_after(block: nn.Module, piece: slice) -> Iterator[None]:
    def cut(_block: nn.Module, _args: object, output: Any) -> Any:
        return (output[0][:, piece], *output[1:]) if isinstance(output, tuple) else output[:, piece]

    with block.register_forward_hook(cut):
        yield
