"""Tells Accelerate and Trainer what they do not know of the mesh.

Both give the ranks of a tensor group the same batches, and save a model that is cut so. They do neither for the keys
"sequence_parallel_size" and "expert_parallel".
"""

import functools
import itertools
import sys
from types import SimpleNamespace
from typing import Any


def _ranks_with_same_batches(accelerator: Any) -> int:
    plugin = accelerator.state.deepspeed_plugin if accelerator.distributed_type == "DEEPSPEED" else None
    keys = "tensor_parallel.autotp_size", "sequence_parallel_size"
    tensor, sequence = (size if isinstance(size := plugin and plugin.get_value(key), int) else 1 for key in keys)
    # Under Accelerate's own `sp_size`, each rank loads other batches, which it then shares with its group.
    has_own_pieces = getattr(getattr(accelerator, "parallelism_config", None), "sp_size", 1) > 1
    return max(tensor, 1) * (1 if has_own_pieces else max(sequence, 1))


class _Mesh:
    """This is as much of a DeviceMesh as Accelerate's loaders read."""

    mesh_dim_names = ("tp",)

    def __init__(self, size: int) -> None:
        self._size = size

    def __getitem__(self, _: str) -> Any:
        return SimpleNamespace(size=lambda: self._size)


def adapt_accelerator(module: Any) -> None:
    prepare_mesh, get_state_dict = module.Accelerator._prepare_device_mesh, module.Accelerator.get_state_dict

    @functools.wraps(prepare_mesh)
    def mesh_for_loaders(self: Any) -> Any:
        return _Mesh(size) if (size := _ranks_with_same_batches(self)) > 1 else prepare_mesh(self)

    @functools.wraps(get_state_dict)
    def get_whole_state_dict(self: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
        engines = (one for one in self._models if hasattr(type(one), "_consolidated_16bit_state_dict"))
        engine = next((one for one in engines if model in (one, one.module)), None)
        if engine and engine._mesh.plan and not engine.zero_optimization_partition_weights():
            return engine._consolidated_16bit_state_dict()
        return get_state_dict(self, model, *args, **kwargs)

    module.Accelerator._prepare_device_mesh, module.Accelerator.get_state_dict = mesh_for_loaders, get_whole_state_dict


class _Rest:
    """The batches of a loader but its first ones."""

    def __init__(self, loader: Any, skipped: int) -> None:
        self._loader, self._skipped, self.set_epoch = loader, skipped, loader.set_epoch

    def __len__(self) -> int:
        return len(self._loader) - self._skipped

    def __iter__(self) -> Any:
        return itertools.islice(self._loader, self._skipped, None)


def adapt_trainer(module: Any) -> None:
    if not hasattr(module, "deepspeed_sp_compute_loss"):
        return
    get_tp_size, compute_loss, skip = (
        module.Trainer.get_tp_size,
        module.deepspeed_sp_compute_loss,
        module.skip_first_batches,
    )

    @functools.wraps(get_tp_size)
    def count_ranks_with_same_batches(self: Any) -> int:
        return max(get_tp_size(self), _ranks_with_same_batches(self.accelerator))  # type: ignore[no-any-return]

    # At stage 3, transformers makes up for a fault of the DeepSpeed whose version the stand-in gives.
    @functools.wraps(compute_loss)
    def compute_own_share(*args: Any, **kwargs: Any) -> Any:
        from unittest import mock

        with mock.patch.object(sys.modules[compute_loss.__module__], "is_deepspeed_zero3_enabled", bool):
            return compute_loss(*args, **kwargs)

    @functools.wraps(skip)
    def skip_first_batches(loader: Any, count: int = 0) -> Any:
        return _Rest(loader, count) if hasattr(loader, "sp_group") else skip(loader, count)

    module.Trainer.get_tp_size = count_ranks_with_same_batches
    module.deepspeed_sp_compute_loss, module.skip_first_batches = compute_own_share, skip_first_batches


def adapt_loading(module: Any) -> None:
    """transformers refuses to load at stage 3 under tensor parallelism. Here the model is still whole then."""
    from unittest import mock

    without_config = mock.patch.object(module, "deepspeed_config", lambda: None)
    if hasattr(module, "_apply_weight_conversions_to_state_dict"):
        module._load_state_dict_into_zero3_model = without_config(module._load_state_dict_into_zero3_model)
