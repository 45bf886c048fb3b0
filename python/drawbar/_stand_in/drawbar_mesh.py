"""Tells Accelerate, Trainer and TRL that the ranks of a sequence or tensor group have the same samples.

They mostly take the number of processes for the number of different batches.
"""

import contextlib
import functools
import inspect
import itertools
import math
import sys
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any


def _sizes_in(plugin: Any) -> list[int]:
    keys = "tensor_parallel.autotp_size", "sequence_parallel_size"
    return [max(size, 1) if isinstance(size := plugin.get_value(key), int) else 1 for key in keys]


def _sizes() -> tuple[int, int, int]:
    """Returns the tensor size, the sequence size of the config's key, and that of Accelerate's own `sp_size`."""
    state = sys.modules["accelerate.state"].AcceleratorState
    if state._shared_state.get("distributed_type") != "DEEPSPEED" or not (plugin := state().deepspeed_plugin):
        return 1, 1, 1
    tensor, sequence = _sizes_in(plugin)
    own = getattr(state._shared_state.get("parallelism_config"), "sp_size", 1)
    return tensor, sequence if own == 1 else 1, own


def _ranks_with_same_batches() -> int:
    # Under Accelerate's own `sp_size`, each rank loads other batches, which it then shares with its group.
    tensor, sequence, _ = _sizes()
    return tensor * sequence


def _first_of_group(rank: int) -> int:
    return rank - rank % _ranks_with_same_batches()


def _batches_in_a_step(ranks: int) -> int:
    tensor, sequence, own = _sizes()
    return max(ranks // (tensor * sequence * own), 1)


@contextlib.contextmanager
def _replaced(owner: Any, **values: Any) -> Iterator[None]:
    from unittest import mock

    with mock.patch.multiple(owner, **values):
        yield


def _on_a_mesh(owner: Any, name: str) -> Callable[[Callable[..., Any]], None]:
    """Under a mesh, the decorated function runs in place of `owner`'s, and gets that as its first argument."""

    def install(replacement: Callable[..., Any]) -> None:
        # An older release may lack the function.
        if original := getattr(owner, name, None):

            @functools.wraps(original)
            def choose(*args: Any, **kwargs: Any) -> Any:
                return original(*args, **kwargs) if _sizes() == (1, 1, 1) else replacement(original, *args, **kwargs)

            setattr(owner, name, choose)

    return install


def adapt_accelerator(module: Any) -> None:
    @_on_a_mesh(module, "prepare_data_loader")
    def share_out_over_groups(original: Any, *args: Any, **kwargs: Any) -> Any:
        state, size = module.PartialState(), _ranks_with_same_batches()
        place = {"num_processes": max(state.num_processes // size, 1), "process_index": state.process_index // size}
        return original(*args, **{key: value for key, value in kwargs.items() if key != "torch_device_mesh"} | place)

    @_on_a_mesh(module.Accelerator, "_prepare_deepspeed")
    def fill_in_auto_values(original: Any, self: Any, *args: Any) -> Any:
        with _replaced(module.Accelerator, num_processes=_batches_in_a_step(self.num_processes)):
            return original(self, *args)

    @_on_a_mesh(module.Accelerator, "gather_for_metrics")
    def gather_each_sample_once(original: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
        size, ranks, gather_object = _ranks_with_same_batches(), self.num_processes, module.gather_object

        def of_first_ranks(rows: Any) -> Any:
            return rows.unflatten(0, (ranks, len(rows) // ranks))[::size].flatten(0, 1)

        with (
            _replaced(self, gather=lambda data: module.recursively_apply(of_first_ranks, module.gather(data))),
            _replaced(module, gather_object=lambda data: gather_object([] if self.process_index % size else data)),
        ):
            return original(self, *args, **kwargs)

    # Under the layout that saved them, the ranks of a group may have had different random states.
    @_on_a_mesh(module, "load_accelerator_state")
    def load_one_random_state(original: Any, *args: Any, **kwargs: Any) -> Any:
        call = inspect.signature(original).bind(*args, **kwargs)
        call.arguments["process_index"] = _first_of_group(call.arguments["process_index"])
        return original(*call.args, **call.kwargs)

    @functools.wraps(get_state_dict := module.Accelerator.get_state_dict)
    def get_whole_state_dict(self: Any, model: Any, *args: Any, **kwargs: Any) -> Any:
        engines = (one for one in self._models if hasattr(type(one), "_consolidated_16bit_state_dict"))
        engine = next((one for one in engines if model in (one, one.module)), None)
        if engine and engine._mesh.plan and not engine.zero_optimization_partition_weights():
            return engine._consolidated_16bit_state_dict()
        return get_state_dict(self, model, *args, **kwargs)

    module.Accelerator.get_state_dict = get_whole_state_dict


def _rows_of_group(take: Any, group: int, batch: Any, rows: slice, **options: Any) -> Any:
    count = rows.stop - rows.start
    return take(batch, slice(group * count, (group + 1) * count) if rows.start else rows, **options)


def adapt_loaders(module: Any) -> None:
    """For an iterable dataset, rank 0 loads a batch for each process, and each takes the rows of its own number."""

    @_on_a_mesh(module.DataLoaderDispatcher, "__init__")
    def dispatch_to_groups(original: Any, self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        size, rank = _ranks_with_same_batches(), self.state.process_index
        groups = max(self.state.num_processes // size, 1)
        self.state = SimpleNamespace(num_processes=groups, process_index=rank, device=self.state.device)
        self.slice_fn = functools.partial(_rows_of_group, self.slice_fn, rank // size)


def adapt_scheduler(module: Any) -> None:
    """A schedule is laid out for the batches of the unshared loader, and moves on by those that a step takes."""

    @_on_a_mesh(module.AcceleratedScheduler, "step")
    def step_for_each_batch(original: Any, *args: Any, **kwargs: Any) -> None:
        state = SimpleNamespace(num_processes=_batches_in_a_step(module.AcceleratorState().num_processes))
        with _replaced(module, AcceleratorState=lambda: state):
            original(*args, **kwargs)


class _Rest:
    """The batches of a loader but its first ones."""

    def __init__(self, loader: Any, skipped: int) -> None:
        self._loader, self._skipped, self.set_epoch = loader, skipped, loader.set_epoch

    def __len__(self) -> int:
        return len(self._loader) - self._skipped

    def __iter__(self) -> Any:
        return itertools.islice(self._loader, self._skipped, None)


def _count_each_token_once(original: Any, trainer: Any, *args: Any) -> Any:
    before, result = trainer.state.num_input_tokens_seen, original(trainer, *args)
    added = trainer.state.num_input_tokens_seen - before
    trainer.state.num_input_tokens_seen = before + added // _ranks_with_same_batches()
    return result


def adapt_trainer(module: Any) -> None:
    @_on_a_mesh(module.Trainer, "get_tp_size")
    def count_ranks_with_same_batches(original: Any, self: Any) -> Any:
        return max(original(self), _ranks_with_same_batches())

    # The workers' seeds and some samplers go by the rank.
    @_on_a_mesh(module.Trainer, "_get_dataloader")
    def load_as_a_group(original: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
        size, rank, ranks = _ranks_with_same_batches(), self.args.process_index, self.args.world_size
        with _replaced(type(self.args), process_index=rank // size, world_size=max(ranks // size, 1)):
            return original(self, *args, **kwargs)

    @_on_a_mesh(module.Trainer, "_load_rng_state")
    def load_one_random_state(original: Any, self: Any, checkpoint: Any) -> None:
        with _replaced(type(self.args), process_index=_first_of_group(self.args.process_index)):
            original(self, checkpoint)

    # Trainer divides the count of labels by the group's size, even if it has not summed it over the ranks.
    @_on_a_mesh(module.Trainer, "_get_num_items_in_batch")
    def count_labels(original: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
        if self.args.average_tokens_across_devices or not hasattr(self, "get_tp_size"):
            return original(self, *args, **kwargs)
        with _replaced(self, get_tp_size=lambda: 1):
            return original(self, *args, **kwargs)

    _on_a_mesh(module.Trainer, "_track_num_input_tokens")(_count_each_token_once)

    @_on_a_mesh(module.Trainer, "floating_point_ops")
    def count_own_piece(original: Any, *args: Any, **kwargs: Any) -> Any:
        return original(*args, **kwargs) // _sizes()[1]

    # At stage 3, transformers makes up for a fault of the DeepSpeed whose version the stand-in gives.
    @_on_a_mesh(module, "deepspeed_sp_compute_loss")
    def compute_own_share(original: Any, *args: Any, **kwargs: Any) -> Any:
        with _replaced(sys.modules[original.__module__], is_deepspeed_zero3_enabled=bool):
            return original(*args, **kwargs)

    @_on_a_mesh(module, "skip_first_batches")
    def skip_pieces_too(original: Any, loader: Any, count: int = 0) -> Any:
        return _Rest(loader, count) if hasattr(loader, "sp_group") else original(loader, count)


def adapt_sampling_trainer(module: Any) -> None:
    """TRL's trainers that generate give a group the same prompts and seed, but read its size only from Accelerate."""

    def get_size(self: Any) -> int:
        return max(int(vars(self).get("_tp_size", 1)), _ranks_with_same_batches())

    def set_size(self: Any, size: int) -> None:
        vars(self)["_tp_size"] = size
        # The gathered rewards have a group's rows once for each rank. TRL checks the batch for that only in training.
        rows, completions = self.args.per_device_eval_batch_size, getattr(self, "num_generations_eval", 1)
        if get_size(self) > 1 and self.eval_dataset is not None and rows % completions:
            raise ValueError(
                f"per_device_eval_batch_size is {rows}, but a sequence or tensor group must make all completions of a "
                f"prompt; use a multiple of {completions}, or lower num_generations_eval"
            )

    def generate_and_count(original: Any, self: Any, *args: Any) -> Any:
        result = _count_each_token_once(original, self, *args)
        self._metrics["train" if self.model.training else "eval"]["num_tokens"] = [self.state.num_input_tokens_seen]
        return result

    for trainer in filter(None, map(vars(module).get, ("GRPOTrainer", "RLOOTrainer", "DistillationTrainer"))):
        trainer._tp_size = property(get_size, set_size)
        _on_a_mesh(trainer, "_generate")(generate_and_count)


def adapt_training_arguments(module: Any) -> None:
    """TRL shares its `generation_batch_size` out over all ranks, and those of a group make the same completions."""

    @functools.wraps(complete := module.TrainingArguments.__post_init__)
    def count_completions_by_ranks(self: Any) -> None:
        complete(self)
        if getattr(self, "generation_batch_size", None) and self.deepspeed_plugin:
            self.generation_batch_size *= math.prod(_sizes_in(self.deepspeed_plugin))

    module.TrainingArguments.__post_init__ = count_completions_by_ranks


def adapt_loading(module: Any) -> None:
    """transformers refuses to load at stage 3 under tensor parallelism. Here the model is still whole then."""
    without_config = _replaced(module, deepspeed_config=lambda: None)
    if hasattr(module, "_apply_weight_conversions_to_state_dict"):
        module._load_state_dict_into_zero3_model = without_config(module._load_state_dict_into_zero3_model)
