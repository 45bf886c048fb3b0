"""Puts a model on the mesh that its config asks for."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor, nn
from torch.utils import _pytree as pytree

from drawbar import _C
from drawbar._errors import InputError
from drawbar._mesh import cuts
from drawbar._mesh.exchange import Exchange, remove_exchanges
from drawbar._mesh.experts import ExpertCuts
from drawbar._mesh.sequence import OwnPieces, SequenceCuts
from drawbar._mesh.tensor import TensorCuts

# DeepSpeed's `tp_model_init` leaves its size on the model, under this name.
ASKED_TENSOR_SIZE = "_drawbar_tensor_size"


class Shape(NamedTuple):
    """The sizes of the axes. `MeshShape` in drawbar/resolved_config.hpp says which ranks are on each."""

    sequence: int = 1
    tensor: int = 1
    expert: int = 1

    @classmethod
    def of(cls, config: _C.Config) -> "Shape":
        return cls(*_C.mesh_shape(config))

    def as_keys(self) -> dict[str, Any]:
        keys = {
            "sequence_parallel_size": self.sequence,
            "tensor_parallel": {"autotp_size": self.tensor},
            "expert_parallel": {"enabled": True, "autoep_size": self.expert},
        }
        return {key: value for (key, value), size in zip(keys.items(), self, strict=True) if size > 1}

    @property
    def ranks_per_sample(self) -> int:
        return self.sequence * self.tensor


class Mesh:
    def __init__(self, model: nn.Module, shape: Shape, rank: int, own_pieces: OwnPieces | None = None) -> None:
        """Finds where to cut, and raises if the model cannot be. It changes nothing."""
        self.shape, self.own_pieces = shape, own_pieces
        self.sequence = SequenceCuts(model, shape.sequence, shape.tensor, own_pieces) if shape.sequence > 1 else None
        self.tensor = TensorCuts(model, rank % shape.tensor, shape.tensor) if shape.tensor > 1 else None
        has_experts = shape.expert * shape.tensor > 1
        self._experts = ExpertCuts(model, rank % shape.expert, shape.expert) if has_experts else None
        self.plan = (self.tensor.plan if self.tensor else {}) | (self._experts.plan if self._experts else {})
        self._is_cut = cuts.is_cut_already(model, self.plan)
        self._deferred: dict[Tensor, Callable[[], Tensor]] = {}
        self._expert_group: _C.ExpertGroup | None = None
        self.head_axis: _C.Axis | None = None  # its ranks have the same hidden states, and share out the head's rows

    def cut(self, model: nn.Module, config: _C.Config) -> None:
        """Replaces the parameters by this rank's parts. All ranks call."""
        remove_exchanges(model)
        if not self._is_cut:
            self._deferred = cuts.cut_values(self.plan)
        cuts.mark(self.plan)
        if self._experts and self._experts.has_experts():
            self._expert_group = _C.ExpertGroup(config, self.shape.expert)

    def describe(self, described: _C.NamedTensors) -> None:
        for parameter, cut in cuts.parameters_in(self.plan):
            described.add_part(parameter, cut.whole_shape(parameter), cut.offsets(parameter))
        while self._deferred:
            described.defer(*self._deferred.popitem())
        if self._expert_group:
            self._expert_group.describe(described)

    def connect(self, model: nn.Module, sequence: _C.Axis, tensor: _C.Axis, both: _C.Axis) -> None:
        """Adds the exchanges to the model."""
        same_samples = tensor if self.own_pieces else both
        if self.shape.ranks_per_sample > 1 and same_samples.size > 1:
            self.head_axis = same_samples
            _SameSamples(same_samples, compares_floats=True).run_before(model)
            # A wrapper's `generate` calls the model within it.
            inner = next((one for one in model.modules() if hasattr(type(one), "generate") and one is not model), None)
            if inner is not None:
                _SameSamples(same_samples, compares_floats=False).run_before(inner)
        if self.sequence:
            self.sequence.connect(model, sequence)
        if self.tensor:
            self.tensor.connect(model, tensor)
        if self._experts and self._expert_group:
            self._experts.connect(self._expert_group, tensor if self.tensor else None)

    def times_counted(self, loss: Tensor, since: int) -> int:
        """The engine sums the gradients of a program's own pieces. A collective in its loss sums them once more.

        `since` is autograd's sequence number at the end of the forward.
        """
        seen, waiting = set(), [loss.grad_fn] if self.own_pieces else []
        while waiting:
            if (node := waiting.pop()) is None or node in seen or node._sequence_nr() < since:
                continue
            if any(word in node.name().lower().replace("_", "") for word in ("allgather", "allreduce")):
                return self.shape.sequence
            seen.add(node)
            waiting += [earlier for earlier, _ in node.next_functions]
        return 1


@dataclass(eq=False)
class _SameSamples(Exchange):
    axis: _C.Axis
    compares_floats: bool

    def __call__(self, model: Any, args: Any, kwargs: dict[str, Any]) -> None:
        given = pytree.tree_leaves((args, [kwargs[key] for key in sorted(kwargs)]))
        if other := self.axis.first_with_other([one for one in given if isinstance(one, Tensor)], self.compares_floats):
            first = _C.rank() - self.axis.rank
            raise InputError(
                f"ranks {first} and {first + other} have got different samples, but they are in one sequence or tensor "
                "group; use the engine's loader, or share the data out over engine.data_parallel_group, and seed any "
                "random collating or sampling alike"
            )
