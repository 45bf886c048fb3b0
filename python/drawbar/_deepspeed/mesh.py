"""DeepSpeed's calls for sequence and tensor parallelism. The cutting itself is done by `initialize`."""

import contextlib
import itertools
import sys
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from drawbar._data.loader import Loader
from drawbar._engine.registry import engine_of
from drawbar._errors import InputError
from drawbar._fused.labels import IGNORED, targets_of
from drawbar._mesh.cuts import cut_of, own_part
from drawbar._mesh.groups import MeshGroups
from drawbar._mesh.mesh import ASKED_TENSOR_SIZE
from drawbar._mesh.sequence import OwnPieces
from drawbar._parallel.distributed import from_all_ranks, init_distributed, use_mpu
from drawbar._zero.gathered import GatheredParameters


def tp_model_init(model: nn.Module, tp_size: int, dtype: Any = None, config: Any = None, **_: Any) -> nn.Module:
    """Has `initialize` cut the model, as "tensor_parallel.autotp_size" does. The config sets the dtype."""
    vars(model)[ASKED_TENSOR_SIZE] = tp_size
    return model


class UlyssesSPAttentionHF:
    @classmethod
    def register_with_transformers(
        cls,
        model_name_or_path: Any,
        core_attn_implementation: str | None,
        sequence_parallel_size: int,
        micro_batch_size: int | None = None,
        seq_length: int | None = None,
        seq_length_is_variable: bool = True,
        disable_in_eval: bool = False,
        max_length: int | None = None,
    ) -> MeshGroups | None:
        """Returns the `mpu` for `initialize`. The model keeps its own attention, and any batch and length work."""
        if sequence_parallel_size == 1:
            return None
        init_distributed()
        state = sys.modules["accelerate.state"].AcceleratorState if "accelerate.state" in sys.modules else None
        plugin = state().deepspeed_plugin if state and state._shared_state else None
        written = plugin and plugin.get_value("tensor_parallel.autotp_size")
        tensor_size: int = getattr(model_name_or_path, ASKED_TENSOR_SIZE, written if isinstance(written, int) else 1)
        groups = MeshGroups(sequence_parallel_size, max(tensor_size, 1), OwnPieces(not disable_in_eval))
        use_mpu(groups)
        return groups


class UlyssesSPDataLoaderAdapter:
    """Yields this rank's piece of each batch that the ranks of its group load, with "shift_labels" for its "labels"."""

    def __init__(self, dl: Any, sp_rank: int, sp_group: Any, sp_world_size: int, device: Any) -> None:
        self.dl, self.device = dl, device
        self.sp_rank, self.sp_group, self.sp_world_size = sp_rank, sp_group, sp_world_size
        # The engine's own loader gives the ranks of a group the same batches.
        self._loaders = 1 if isinstance(dl, Loader) else sp_world_size

    def __len__(self) -> int:
        return len(self.dl) * self._loaders

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return map(self._piece_of, self.dl if self._loaders == 1 else self._batches_of_all())

    def set_epoch(self, epoch: int) -> None:
        if hasattr(self.dl, "set_epoch"):
            self.dl.set_epoch(epoch)

    def _batches_of_all(self) -> Iterator[Mapping[str, Any]]:
        for batch in itertools.chain(self.dl, itertools.repeat(None)):
            own = batch and {key: value.cpu() if isinstance(value, Tensor) else value for key, value in batch.items()}
            if not (batches := list(filter(None, from_all_ranks(own, self.sp_group)))):
                return
            yield from batches

    def _piece_of(self, batch: Mapping[str, Any]) -> dict[str, Any]:
        if not isinstance(batch, Mapping) or "input_ids" not in batch:
            raise InputError('UlyssesSPDataLoaderAdapter needs batches that are dicts with "input_ids"')
        whole, (rows, length) = dict(batch), batch["input_ids"].shape
        whole.setdefault("position_ids", torch.arange(length).expand(rows, length))
        # The last token of a piece predicts the first of the next, so the labels are shifted before the cut.
        if (labels := whole.pop("labels", None)) is not None:
            whole["shift_labels"] = targets_of(labels, whole.get("shift_labels"))
        for key, value in whole.items():
            if isinstance(value, Tensor) and value.shape[1:2] == (length,):
                padding = (*[0] * (2 * value.dim() - 3), max(self.sp_world_size - length, 0))
                value = F.pad(value, padding, value=IGNORED if key == "shift_labels" else 0)
                value = value.tensor_split(self.sp_world_size, 1)[self.sp_rank].contiguous()
            whole[key] = value.to(self.device) if isinstance(value, Tensor) else value
        return whole


@contextlib.contextmanager
def gather_cut_parameters(
    params: Tensor | Iterable[Tensor], module: Any = None, enabled: bool = True
) -> Iterator[None]:
    """Within this, the parameters are whole, and changes that all ranks make alike are kept. All ranks enter it."""
    parameters = [] if not enabled else [params] if isinstance(params, Tensor) else list(params)
    wholes: dict[Tensor, Tensor] = {}
    for engine in dict.fromkeys(filter(None, map(engine_of, filter(cut_of, parameters)))):
        own = {engine._name_of(p): p for p in parameters if cut_of(p) and engine_of(p) is engine}
        engine._native.for_each_weight(
            lambda names, values, own=own: wholes.update({own[names[0]]: values}),  # type: ignore[misc]
            engine._model.tensors().keys() - own.keys(),
        )
    with GatheredParameters(parameters):
        parts = {parameter: parameter.data for parameter in wholes}
        try:
            for parameter, whole in wholes.items():
                parameter.data = whole.to(parameter)
            yield
        finally:
            for parameter, part in parts.items():
                whole, parameter.data = parameter.data, part
                parameter.data.copy_(own_part(parameter, whole))
