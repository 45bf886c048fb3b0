"""Puts a hollow model on a mesh without other ranks, so that its pass has the sizes that one rank's would have."""

from typing import Any

import torch
from torch import Tensor, nn

from drawbar import _C
from drawbar._mesh import cuts
from drawbar._mesh.mesh import Mesh, Shape


class HollowAxis:
    """Stands for the first rank of an Axis. Its results have the right shapes."""

    rank = 0

    def __init__(self, size: int) -> None:
        self.size = size

    def lengths_of_pieces(self, length: int) -> list[int]:
        return [len(piece) for piece in torch.arange(length).tensor_split(self.size)]

    def first_with_other(self, *_: object) -> int:
        return 0

    def sum(self, tensor: Tensor) -> Tensor:
        return tensor.clone()

    def gather(self, piece: Tensor, dim: int, lengths: list[int]) -> Tensor:
        return torch.cat([piece.narrow(dim, 0, length) for length in lengths], dim)

    def to_heads(self, piece: Tensor, lengths: list[int]) -> Tensor:
        return self.gather(piece.chunk(self.size, 2)[0], 1, lengths)

    def to_tokens(self, heads: Tensor, lengths: list[int]) -> Tensor:
        return torch.cat([heads[:, : lengths[0]]] * self.size, 2)


def put_on_mesh(twin: nn.Module, shape: Shape) -> _C.Axis | None:
    """Returns the axis that shares out the head's rows. Experts get as many tokens as they send, so they stay whole."""
    if shape.ranks_per_sample == 1:
        return None
    mesh = Mesh(twin, shape._replace(expert=1), 0)
    for parameter, cut in cuts.parameters_in(mesh.plan):
        parameter.data = parameter.data.flatten()[: parameter.numel() // cut.count].view(cut.part_of(parameter).shape)
    cuts.mark(mesh.plan)
    axes: list[Any] = [HollowAxis(size) for size in (shape.sequence, shape.tensor, shape.ranks_per_sample)]
    mesh.connect(twin, *axes)
    return mesh.head_axis
