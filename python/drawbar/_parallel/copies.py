"""Under an `mpu`, a tensor without Megatron's mark counts as a copy. This finds one that is a shard after all.

Values that differ within a group prove nothing by themselves, since each rank may have drawn its own. But they do if
the ranks have drawn the same random numbers, or if the forward communicates although nothing is marked. And so do
gradients that differ, unless dropout may be the cause.
"""

import contextlib
import ctypes
import zlib
from collections.abc import Iterator
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor, nn

from drawbar._errors import InputError
from drawbar._parallel.distributed import from_all_ranks, random_states, tensor_parallel_group
from drawbar._parallel.layers import EmbeddingBag1D, MoE
from drawbar._zero.guard import is_sharded
from drawbar._zero.shares import shares

_MARKS = ("tensor_model_parallel", "model_parallel")
_SAMPLED_ELEMENTS = 1024  # of each gradient


def is_cut(tensor: Tensor) -> bool:
    return any(getattr(tensor, mark, False) for mark in _MARKS)


class Copies:
    """All ranks make the same calls, and an error is raised on all of a group or more."""

    def __init__(self, model: nn.Module, tensors: dict[str, Tensor], mpu: Any) -> None:
        """Runs before the engine gives every copy the first rank's values."""
        self._group = tensor_parallel_group(mpu) if mpu else None
        self._suspect: str | None = None  # a tensor whose values have differed, in a model without marks
        self._hooks: list[Any] = []
        self._gradients: dict[str, Tensor] = {}
        if self._group is None or dist.get_world_size(self._group) == 1:
            return
        layers = [module for module in model.modules() if isinstance(module, MoE | EmbeddingBag1D)]
        spread = {id(tensor) for layer in layers for tensor in layer.state_dict(keep_vars=True).values()}
        unmarked = {
            name: tensor
            for name, tensor in tensors.items()
            if id(tensor) not in spread and not any(hasattr(tensor, mark) for mark in _MARKS)
        }
        self._refuse_mixed_shards(tensors)
        self._random_state = _random_checksum()
        checksums = {name: self._checksum_of(tensor) for name, tensor in unmarked.items()}
        states, all_sums = zip(*from_all_ranks((self._random_state, checksums), self._group), strict=True)
        differing = next((name for name in checksums if len({sums.get(name) for sums in all_sums}) > 1), None)
        _refuse_on_all(differing if len(set(states)) == 1 else None, "has other values on ranks that are seeded alike")
        if not any(map(is_cut, tensors.values())):
            self._suspect = differing
        for name, tensor in unmarked.items():
            if tensor.requires_grad:
                self._hooks.append(tensor.register_hook(lambda gradient, name=name: self._sample(name, gradient)))

    @contextlib.contextmanager
    def _watched_forward(self, suspect: str, group: Any) -> Iterator[None]:
        before = group._get_sequence_number_for_group()
        yield
        if group._get_sequence_number_for_group() != before:
            _refuse(suspect, "had other values on the ranks of a group, among which the model communicates")
        self._suspect = None

    def watch_forward(self) -> contextlib.AbstractContextManager[None]:
        return self._watched_forward(self._suspect, self._group) if self._suspect else contextlib.nullcontext()

    def check_gradients(self) -> None:
        """Compares the first micro-batch's gradients within each group. A shard may have begun as zeros everywhere."""
        if not self._hooks:
            return
        for hook in self._hooks:
            hook.remove()
        own = self._random_state, _random_checksum(), self._gradients
        before, after, gradients = zip(*from_all_ranks(own, self._group), strict=True)
        has_own_noise = len(set(before + after)) > len(set(before)) and len(set(after)) > 1
        _refuse_on_all(
            None if has_own_noise else _first_apart(gradients), "gets other gradients on the ranks of a group"
        )
        self._hooks, self._gradients = [], {}

    def _sample(self, name: str, gradient: Tensor | None) -> None:
        if gradient is not None and gradient.layout == torch.strided and name not in self._gradients:
            stride = -(-gradient.numel() // _SAMPLED_ELEMENTS) | 1
            self._gradients[name] = gradient.detach().reshape(-1)[::stride].to("cpu", torch.float32, copy=True)

    def _spans_group(self, tensor: Tensor) -> bool:
        """True if zero.Init has shared the tensor out among ranks of one model-parallel group."""
        if not is_sharded(tensor) or tensor not in shares:
            return False
        holders, members = (set(dist.get_process_group_ranks(one)) for one in (shares[tensor].group, self._group))
        return len(holders & members) > 1

    def _refuse_mixed_shards(self, tensors: dict[str, Tensor]) -> None:
        for name, tensor in tensors.items():
            if is_cut(tensor) and self._spans_group(tensor):
                raise InputError(f'zero.Init has given all ranks the same part of "{name}"; pass it the `mpu` too')

    def _checksum_of(self, tensor: Tensor) -> int:
        if self._spans_group(tensor) or tensor.is_meta or tensor.layout != torch.strided:
            return 0
        return _checksum(shares[tensor].own(tensor) if is_sharded(tensor) else tensor)


def _checksum(tensor: Tensor) -> int:
    values = tensor.detach().cpu().contiguous()
    return zlib.crc32((ctypes.c_char * values.nbytes).from_address(values.data_ptr())) if values.numel() else 0


def _random_checksum() -> int:
    return _checksum(torch.cat(random_states()))


def _first_apart(gradients: tuple[dict[str, Tensor], ...]) -> str | None:
    """A gradient that is tiny beside the others may be nothing but rounding, in which the ranks may differ."""
    first = gradients[0]
    noise = 0.01 * max((float(sample.norm()) for sample in first.values()), default=0)
    for name, sample in first.items():
        for other in (one[name] for one in gradients[1:] if name in one):
            if (sample - other).norm() > 0.1 * sample.norm() + noise:
                return name
    return None


def _refuse_on_all(name: str | None, evidence: str) -> None:
    if found := next(filter(None, from_all_ranks(name)), None):
        _refuse(found, evidence)


def _refuse(name: str, evidence: str) -> NoReturn:
    raise InputError(
        f'"{name}" counts as a copy, but {evidence}; if it is cut over the model-parallel group, give it the '
        "attributes `tensor_model_parallel = True` and `partition_dim`, and else `tensor_model_parallel = False`"
    )
