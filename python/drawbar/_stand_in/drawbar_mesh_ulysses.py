"""Gives Trainer the loss of one process under Accelerate's own `sp_size`, where a rank gets a piece of each batch."""

import itertools
import sys
from typing import Any

from drawbar_mesh import on_a_mesh, replaced, sizes


class _Rest:
    """The batches of a loader but its first ones."""

    def __init__(self, loader: Any, skipped: int) -> None:
        self._loader, self._skipped, self.set_epoch = loader, skipped, loader.set_epoch

    def __len__(self) -> int:
        return len(self._loader) - self._skipped

    def __iter__(self) -> Any:
        return itertools.islice(self._loader, self._skipped, None)


def _count_labels(batches: list[Any], over_all_ranks: bool) -> Any:
    """Returns how many labels a whole batch has on average, in this sequence group or in all."""
    from deepspeed.utils import groups

    dist = sys.modules["torch"].distributed
    group = None if over_all_ranks else groups._get_sequence_parallel_group()
    dist.all_reduce(count := sum((one["shift_labels"] != -100).sum() for one in batches), group=group)
    return count * sizes()[2] / (dist.get_world_size(group) * len(batches))


def adapt_trainer(module: Any) -> None:
    @on_a_mesh(module.Trainer, "get_batch_samples")
    def count_the_steps_labels(original: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
        batches, count = original(self, *args, **kwargs)
        has_pieces = sizes()[2] > 1 and batches and "shift_labels" in batches[0]
        self._mean_labels = _count_labels(batches, self.args.average_tokens_across_devices) if has_pieces else None
        return batches, count

    # On pieces, Trainer takes each batch's mean, so a label of a short batch would weigh more than one of a long batch.
    @on_a_mesh(module.Trainer, "compute_loss")
    def weigh_labels_alike(original: Any, self: Any, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        if getattr(self, "_mean_labels", None) is None or not self.model.training:
            return original(self, model, inputs, *args, **kwargs)
        if self.label_smoother or self.compute_loss_func:
            raise ValueError(
                "with ParallelismConfig's sp_size, Trainer ignores label_smoothing_factor and compute_loss_func; put "
                '"sequence_parallel_size" into the DeepSpeed config instead'
            )
        weight = _count_labels([inputs], over_all_ranks=False) / self._mean_labels.clamp(min=1e-9)
        result = original(self, model, inputs, *args, **kwargs)
        return (result[0] * weight, *result[1:]) if isinstance(result, tuple) else result * weight

    # At stage 3, transformers makes up for a fault of the DeepSpeed whose version the stand-in gives.
    @on_a_mesh(module, "deepspeed_sp_compute_loss")
    def compute_own_share(original: Any, *args: Any, **kwargs: Any) -> Any:
        with replaced(sys.modules[original.__module__], is_deepspeed_zero3_enabled=bool):
            return original(*args, **kwargs)

    @on_a_mesh(module, "skip_first_batches")
    def skip_pieces_too(original: Any, loader: Any, count: int = 0) -> Any:
        return _Rest(loader, count) if hasattr(loader, "sp_group") else original(loader, count)
