"""Tells Accelerate that the ranks of a sequence or tensor group have the same samples."""

import functools
import inspect
from types import SimpleNamespace
from typing import Any

from drawbar_mesh import batches_in_a_step, first_of_group, on_a_mesh, ranks_with_same_batches, replaced


def adapt_accelerator(module: Any) -> None:
    @on_a_mesh(module, "prepare_data_loader")
    def share_out_over_groups(original: Any, *args: Any, **kwargs: Any) -> Any:
        state, size = module.PartialState(), ranks_with_same_batches()
        place = {"num_processes": max(state.num_processes // size, 1), "process_index": state.process_index // size}
        return original(*args, **{key: value for key, value in kwargs.items() if key != "torch_device_mesh"} | place)

    @on_a_mesh(module.Accelerator, "_prepare_deepspeed")
    def fill_in_auto_values(original: Any, self: Any, *args: Any) -> Any:
        with replaced(module.Accelerator, num_processes=batches_in_a_step(self.num_processes)):
            return original(self, *args)

    @on_a_mesh(module.Accelerator, "gather_for_metrics")
    def gather_each_sample_once(original: Any, self: Any, *args: Any, **kwargs: Any) -> Any:
        size, ranks, gather_object = ranks_with_same_batches(), self.num_processes, module.gather_object

        def of_first_ranks(rows: Any) -> Any:
            return rows.unflatten(0, (ranks, len(rows) // ranks))[::size].flatten(0, 1)

        with (
            replaced(self, gather=lambda data: module.recursively_apply(of_first_ranks, module.gather(data))),
            replaced(module, gather_object=lambda data: gather_object([] if self.process_index % size else data)),
        ):
            return original(self, *args, **kwargs)

    # Under the layout that saved them, the ranks of a group may have had different random states.
    @on_a_mesh(module, "load_accelerator_state")
    def load_one_random_state(original: Any, *args: Any, **kwargs: Any) -> Any:
        call = inspect.signature(original).bind(*args, **kwargs)
        call.arguments["process_index"] = first_of_group(call.arguments["process_index"])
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

    @on_a_mesh(module.DataLoaderDispatcher, "__init__")
    def dispatch_to_groups(original: Any, self: Any, *args: Any, **kwargs: Any) -> None:
        original(self, *args, **kwargs)
        size, rank = ranks_with_same_batches(), self.state.process_index
        groups = max(self.state.num_processes // size, 1)
        self.state = SimpleNamespace(num_processes=groups, process_index=rank, device=self.state.device)
        self.slice_fn = functools.partial(_rows_of_group, self.slice_fn, rank // size)


def adapt_scheduler(module: Any) -> None:
    """A schedule is laid out for the batches of the unshared loader, and moves on by those that a step takes."""

    @on_a_mesh(module.AcceleratedScheduler, "step")
    def step_for_each_batch(original: Any, *args: Any, **kwargs: Any) -> None:
        state = SimpleNamespace(num_processes=batches_in_a_step(module.AcceleratorState().num_processes))
        with replaced(module, AcceleratorState=lambda: state):
            original(*args, **kwargs)
