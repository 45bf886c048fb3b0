"""The engine as a torch.nn.Module. It forwards to the C++ engine, and keeps the Python objects in step with it."""

import contextlib
import functools
import inspect
import json
import os
import statistics
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import ReduceLROnPlateau
from torch.utils.data import IterableDataset

from drawbar import _C
from drawbar._checkpoints import Checkpoints
from drawbar._config import TYPES
from drawbar._distributed import from_all_ranks
from drawbar._errors import Error, InputError
from drawbar._fused.swap import FusedLayers, unfuse
from drawbar._grouping import Grouping
from drawbar._loader import Loader, PostProcess
from drawbar._model import Model, plain_name
from drawbar._param_groups import PluginScheduler
from drawbar._schedules import CustomSchedules
from drawbar._sharded import ShardedModel, Unit
from drawbar._units import choose_units
from drawbar._wandb import wandb_monitor

_engines: list["weakref.ref[Engine]"] = []


def engine_of(parameter: Tensor) -> "Engine | None":
    """The latest that has it."""
    alive = (engine for reference in reversed(_engines) if (engine := reference()) and engine._native_or_none)
    return next((engine for engine in alive if id(parameter) in engine._model.names), None)


class Engine(nn.Module):
    """Trains `module` on all ranks, which make the same calls in the same order. Other attributes are the module's."""

    def __init__(
        self,
        module: nn.Module,
        config: _C.Config,
        optimizer: torch.optim.Optimizer | None,
        parameters: list[Any],
        scheduler: Any,
        layout: _C.ModelParallel,
    ) -> None:
        """drawbar.initialize makes one."""
        super().__init__()
        self.module = module
        self.config: dict[str, Any] = json.loads(config.json(""))
        self.global_rank, self.local_rank, self.world_size = _C.rank(), _C.local_rank(), _C.world_size()
        self.training_dataloader: Loader | None = None
        resolved = json.loads(_C.ResolvedConfig(config, self.world_size // layout.size()).json())
        self._autocast_type = TYPES.get(resolved.get("torch_autocast", {}).get("dtype"))
        self._model = Model(module)
        self._schedules = CustomSchedules(config)
        self._knows_seqlen = "curriculum_seqlen" in inspect.signature(module.forward).parameters
        self._is_seqlen_asked_for = self._has_gradients = False
        self._boundary: bool | None = None

        grouping = Grouping(optimizer, parameters, config)
        self._foreign = foreign = grouping.foreign
        chosen = choose_units(module)
        units = {unit: (_C.Unit(list(tensors)), tensors) for unit, tensors in chosen.items()}
        described = self._describe([p for tensors, _, _ in grouping.groups for p in tensors], layout)
        described.units = [unit for unit, _ in units.values()]
        step, couples = (foreign.step, foreign.couples_tensors) if foreign else (None, False)
        monitor = wandb_monitor(resolved["wandb"]) if "wandb" in resolved else None
        schedules = self._schedules.late_bound()
        native = _C.Engine(described, config, grouping.groups, layout, schedules, step, couples, monitor)
        self._native_or_none: _C.Engine | None = native

        self.device = native.device()
        self._trained = {id(p) for tensors in native.group_parameters() for p in tensors}
        self._model.fit_buffers(self.device, native.compute_type() if config.has("data_types.buffer_dtype") else None)
        unfuse(module)
        self._fused = FusedLayers(module, config) if resolved["fused_layers"] and self.device.type == "cpu" else None
        self._owes_fused_report: bool = resolved["fused_layers"]
        sharded = {
            owner: Unit(unit, absent)
            for owner, (unit, tensors) in units.items()
            if (absent := [p for p in tensors if not native.has_values(p)])
        }
        self._sharded = ShardedModel(module, sharded, native, self._model.names) if sharded else None
        # The model may compute in fp32 in a 16-bit run, where the CPU is faster in that.
        self._input_type = native.compute_type() if native.precision_type() != torch.float32 else None

        if foreign:
            foreign.attach(native, self._sharded, self._model.sparse_tables())
        self._optimizer, self._groups = grouping.go_live(native, weakref.WeakMethod(self._step_for_optimizer))
        self.optimizer = self._optimizer
        is_function = callable(scheduler) and not hasattr(scheduler, "step")
        self._own_scheduler = scheduler(self.optimizer) if is_function else scheduler
        has_plugin = self.optimizer is not None and config.has("scheduler.type")
        self.lr_scheduler: Any = (
            PluginScheduler(self.optimizer) if self.optimizer and has_plugin else self._own_scheduler
        )
        self._checkpoints = Checkpoints(self._model, self._groups, foreign, self._own_scheduler)
        _engines[:] = [*(reference for reference in _engines if reference()), weakref.ref(self)]

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("_") or "module" not in self._modules:
                raise
        found = getattr(self.module, name)
        # A rank of transformers that has finished its text must go on gathering weights for the others.
        if name == "generate" and self._sharded and self.world_size > 1 and hasattr(self.module, "generation_config"):
            return functools.partial(found, synced_gpus=True)
        return found

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Calls the module, with tensor arguments on its device, and in a 16-bit run with floats in its type."""
        if torch.is_grad_enabled() and self._native.sequence_length() is not None:
            if self._knows_seqlen:
                kwargs.setdefault("curriculum_seqlen", self._native.sequence_length())
            elif not self._is_seqlen_asked_for:
                _C.warn("the model takes no `curriculum_seqlen`, so cut each batch to engine.curriculum_seqlen()")
        kwargs = {key: self._prepared(value) for key, value in kwargs.items()}
        with self._autocast():
            return self.module(*map(self._prepared, args), **kwargs)

    def backward(self, loss: Tensor, retain_graph: bool = False, scale_wrt_gas: bool = True) -> None:
        """Takes a micro-batch's mean loss. Without `scale_wrt_gas`, it is already divided by the accumulation steps."""
        if not isinstance(loss, Tensor):
            raise Error(f"backward takes the loss as a tensor, but got {type(loss).__name__}; were labels given?")
        self._model.refuse_new_parameters()
        if any(p.grad is not None for p in self.module.parameters() if id(p) in self._trained):
            _C.warn(
                "gradients from a backward outside this engine are dropped; pass each of its losses to its backward"
            )
        self._native.backward(loss, not scale_wrt_gas, retain_graph)
        self._has_gradients = True

    def step(self, lr_kwargs: dict[str, Any] | None = None) -> None:
        """Ends a micro-batch. After a step's last one it clips, updates, and steps the scheduler with `lr_kwargs`."""
        if not self._end_micro_batch(False) or self._own_scheduler is None or self._native.was_step_skipped():
            return
        if not isinstance(self._own_scheduler, ReduceLROnPlateau):
            self._own_scheduler.step(**lr_kwargs or {})
        elif lr_kwargs:
            # The ranks must come to the same rates.
            self._own_scheduler.step(statistics.fmean(from_all_ranks(float(lr_kwargs["metrics"]))))

    def set_gradient_accumulation_boundary(self, is_boundary: bool | None) -> None:
        """Says from now on whether a micro-batch is the last of its step. With None, the engine counts again."""
        self._boundary = is_boundary
        self._native.set_accumulation_boundary(is_boundary)

    def is_gradient_accumulation_boundary(self) -> bool:
        return self._native.is_accumulation_boundary()

    def train_batch_size(self) -> int:
        return self._native.global_batch_size()

    def train_micro_batch_size_per_gpu(self) -> int:
        return self._native.micro_batch_size()

    def gradient_accumulation_steps(self) -> int:
        return self._native.accumulation_steps()

    @property
    def global_steps(self) -> int:
        """The skipped ones too."""
        return self._native.steps()

    @property
    def skipped_steps(self) -> int:
        return self._native.skipped_steps()

    @property
    def global_samples(self) -> int:
        return self.global_steps * self.train_batch_size()

    def loss_scale(self) -> float:
        return self._native.loss_scale()

    def get_global_grad_norm(self) -> float:
        """Of the last step, from before clipping."""
        return self._native.gradient_norm()

    def get_lr(self) -> list[float]:
        """Of the next step."""
        return [group["lr"] for group in self._optimizer.param_groups] if self._optimizer else []

    def stop_signal(self) -> int:
        """The signal that has asked any rank to stop, or 0. See drawbar.catch_stop_signals. All ranks call."""
        return self._native.stop_signal()

    def deepspeed_io(
        self,
        dataset: Any,
        *,
        route: str = "train",
        shuffle: bool | None = None,
        seed: int = 0,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        num_local_io_workers: int = 0,
        pin_memory: bool = False,
    ) -> Loader:
        """A loader of this rank's micro-batches. Only the route "train" follows a curriculum and shuffles."""
        if isinstance(dataset, IterableDataset) or not hasattr(dataset, "__len__"):
            raise InputError("the engine's loader needs a dataset with a length and indices; read a stream yourself")
        trains = route == "train"
        order = self._native.sample_order(
            len(dataset), trains if shuffle is None else shuffle, seed, "" if trains else route, trains
        )
        # With the global generator, each new loop would move the model's random numbers, and a resume would differ.
        generator = torch.Generator().manual_seed(seed + self.global_rank + self.world_size * self.global_steps)
        return Loader(
            dataset,
            order,
            collate_fn=collate_fn,
            num_workers=num_local_io_workers,
            pin_memory=pin_memory,
            generator=generator,
        )

    def curriculum_seqlen(self) -> int | None:
        """What "curriculum_learning" says for the step under way."""
        self._is_seqlen_asked_for = True
        return self._native.sequence_length()

    def set_data_post_process_func(self, post_process_func: PostProcess) -> None:
        """It gets each training batch with the curricula's difficulties, and returns the batch to use."""
        if self.training_dataloader is None:
            raise Error("this engine has no loader; pass `training_data` to initialize")
        self._is_seqlen_asked_for = True
        self.training_dataloader.post_process_func = post_process_func

    def set_custom_curriculum_learning_schedule(self, schedule_func_dict: Mapping[str, Callable[[int], int]]) -> None:
        """For each curriculum whose "schedule_type" is "custom": its difficulty at a step, from 1."""
        self._schedules.set(schedule_func_dict)

    @contextlib.contextmanager
    def evaluation_weights(self) -> Iterator[None]:
        """Within this, the model has the weights that an optimizer plugin wants evaluated. All ranks call."""
        self._native.use_evaluation_weights(True)
        yield
        self._native.use_evaluation_weights(False)

    def full_state_dict(self, dtype: torch.dtype | None = None) -> dict[str, Any] | None:
        """The module's state_dict, whole and on the CPU, on rank 0. All ranks call, and the others get None.

        Parameters are in `dtype`, or else in the type that the module has them in.
        """
        return self._full_state_dict(dtype, lambda values: values)

    def save_weights(self, file: str | os.PathLike[str]) -> None:
        """Writes all parameters and buffers as one safetensors file, trained ones in fp32. All ranks call."""
        self._model.refuse_new_parameters()
        self._model.follow_new_buffers()
        self._native.save_weights(os.fspath(file))

    def load_weights(self, file: str | os.PathLike[str]) -> None:
        """From such a file. A rank reads only its own share. All ranks call."""
        self._model.follow_new_buffers()
        self._native.load_weights(os.fspath(file))

    def _full_state_dict(self, dtype: torch.dtype | None, store: Callable[[Tensor], Any]) -> dict[str, Any] | None:
        """With what `store` gives for each tensor."""
        self._model.refuse_new_parameters()
        self._model.follow_new_buffers()
        state = {plain_name(key): value for key, value in self.module.state_dict(keep_vars=True).items()}
        # A module's hooks may have given its tensors other keys than their names.
        keys = defaultdict(list)
        for key, value in state.items():
            keys[id(value)].append(key)
        tensors = self._model.tensors()

        def keep(names: list[str], values: Tensor) -> None:
            # Another rank's expert is not in this rank's module.
            own = tensors.get(names[0], values)
            is_cast = values.is_floating_point() and (own is values or isinstance(own, nn.Parameter))
            own_type = self._native.compute_type() if own is values else own.dtype
            if self.global_rank == 0:
                kept = store(values.to("cpu", (dtype or own_type) if is_cast else None))
                state.update(dict.fromkeys(names if own is values else keys[id(own)], kept))

        self._native.for_each_weight(keep)
        return state if self.global_rank == 0 else None

    def save_checkpoint(
        self,
        save_dir: str | os.PathLike[str],
        tag: object = None,
        client_state: Mapping[str, Any] | None = None,
        *,
        keep: int = 0,
        exclude_frozen_parameters: bool = False,
    ) -> str:
        """Returns the checkpoint's folder. Of those without a tag, the last `keep` stay; 0 is all. All ranks call."""
        return self._checkpoints.save(
            self._native, os.fspath(save_dir), _tag_of(tag), dict(client_state or {}), keep, exclude_frozen_parameters
        )

    def load_checkpoint(
        self,
        load_dir: str | os.PathLike[str],
        tag: object = None,
        load_module_strict: bool = True,
        load_optimizer_states: bool = True,
        load_lr_scheduler_states: bool = True,
        load_module_only: bool = False,
    ) -> tuple[str | None, dict[str, Any] | None]:
        """Returns the checkpoint's folder and its client state, or None twice if there is none. All ranks call."""
        options = _C.LoadOptions()
        options.tag, options.is_strict, options.weights_only = _tag_of(tag), load_module_strict, load_module_only
        options.restarts_optimizer = not load_optimizer_states
        return self._checkpoints.load(self._native, os.fspath(load_dir), options, load_lr_scheduler_states)

    def destroy(self) -> None:
        """Frees the engine's memory now, as deleting it does. Weights that ZeRO-3 has sharded go with it."""
        self._native_or_none = self._fused = None

    @property
    def _native(self) -> _C.Engine:
        if self._native_or_none is None:
            raise Error("this engine has been destroyed, or a later one has taken over its model")
        return self._native_or_none

    def _end_micro_batch(self, ends_step: bool) -> bool:
        """Returns whether that has ended a step. With `ends_step` it does, whatever the count of micro-batches."""
        if not self._groups:
            raise Error("step was called, but this engine has nothing to train; give it an optimizer")
        self._groups.send_changes(self._native)
        self._native.set_accumulation_boundary(ends_step or self._boundary)
        try:
            if not self._native.step():
                return False
        finally:
            self._native.set_accumulation_boundary(self._boundary)
        self._has_gradients = False
        # The second keeps torch's schedulers from warning that the optimizer has not stepped.
        vars(self._optimizer).update(overflow=self._native.was_step_skipped(), _opt_called=True)
        self._groups.show_schedule(self._native)
        if self._owes_fused_report:
            self._owes_fused_report = False
            _C.note(f"fused layers: {self._fused.report() if self._fused else 'they run only on a CPU'}")
        return True

    def _step_for_optimizer(self) -> None:
        """What optimizer.step() does. As in PyTorch, it applies any gradients so far, and steps no scheduler."""
        if self._has_gradients or any(p.grad is not None for p in self.module.parameters() if self._trains(p)):
            self._end_micro_batch(True)

    def _autocast(self) -> contextlib.AbstractContextManager[Any]:
        dtype = self._autocast_type
        return torch.autocast(self.device.type, dtype) if dtype else contextlib.nullcontext()

    def _describe(self, trained: list[Tensor], layout: _C.ModelParallel) -> _C.NamedTensors:
        return self._model.describe(trained, layout)

    def _prepared(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        moved = value if value.device == self.device else _C.to_device(value, self.device)
        return moved.to(self.device, self._input_type if value.is_floating_point() else None)

    def _name_of(self, parameter: Tensor) -> str:
        return self._model.names[id(parameter)]

    def _trains(self, parameter: Tensor) -> bool:
        return id(parameter) in self._trained

    def _gather(self, parameters: list[Tensor]) -> None:
        self._native.gather(parameters)
        if self._sharded:
            self._sharded.unguard(parameters)

    def _release(self, parameters: list[Tensor], source: int | None) -> None:
        if self._sharded:
            self._sharded.guard(parameters)
        self._native.release(parameters, source)

    def _hand_back_weights(self) -> None:
        """Leaves the module as a plain one. The gathered memory outlives the engine."""
        self._gather([tensor for tensor in self._model.tensors().values() if id(tensor) in self._model.names])
        if self._sharded:
            self._sharded.unwrap()
        self.destroy()


def _tag_of(tag: object) -> str:
    return "" if tag is None else str(tag)
