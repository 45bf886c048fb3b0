"""The engine as a torch.nn.Module. It forwards to the C++ engine, and keeps the Python objects in step with it."""

import contextlib
import copy
import functools
import os
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch import Tensor, nn

from drawbar import _C
from drawbar._checkpoint import weights, zero_to_fp32
from drawbar._checkpoint.attachments import Checkpoints
from drawbar._checkpoint.files import Folder
from drawbar._config.resolved import DeepSpeedConfig
from drawbar._data.curriculum import Curricula
from drawbar._data.loader import Loader, Loaders, PostProcess
from drawbar._engine.dtypes import InputCasts
from drawbar._engine.getters import ConfigGetters
from drawbar._engine.model import Model
from drawbar._engine.monitors import Monitor, wandb_monitor
from drawbar._engine.recompute import set_recomputing, stop_recomputing
from drawbar._engine.registry import register
from drawbar._engine.swapped_optimizer import with_swapped_state
from drawbar._errors import Error, InputError, refuse
from drawbar._fused.swap import FusedLayers, unfuse
from drawbar._log import deepspeed_logger
from drawbar._memory.advice import advising_on_memory
from drawbar._mesh.mesh import Mesh
from drawbar._optim.grouping import Grouping
from drawbar._optim.plugin_state import state_of_plugin, take_assigned_state
from drawbar._optim.schedules import Schedule, scheduler_for, step_scheduler
from drawbar._optim.stock import run_step_hooks
from drawbar._optim.wrapper import DeepSpeedOptimizer, HookHolder
from drawbar._parallel.agreement import on_all_ranks
from drawbar._parallel.copies import Copies
from drawbar._parallel.distributed import data_parallel_group
from drawbar._zero.consolidated import Wholes
from drawbar._zero.gathered import load_layer_by_layer
from drawbar._zero.sharded import shard_model
from drawbar._zero.units import choose_units


class Engine(ConfigGetters, nn.Module):
    """Trains `module` on all ranks, which make the same calls in the same order. Other attributes are the module's."""

    def __init__(
        self,
        module: nn.Module,
        config: DeepSpeedConfig,
        optimizer: torch.optim.Optimizer | None,
        parameters: list[Any],
        scheduler: Any,
        mpu: Any,
        layout: _C.ModelParallel,
        mesh: Mesh,
        collate_fn: Callable[[list[Any]], Any] | None,
    ) -> None:
        """drawbar.initialize makes one."""
        nn.Module.__init__(self)
        self.module, self.mpu, self.collate_fn = module, mpu, collate_fn
        self._config, self.config = config, config._param_dict
        self.global_rank, self.local_rank, self.world_size = _C.rank(), _C.local_rank(), _C.world_size()
        by_samples = layout if layout.size() > 1 else _C.ModelParallel(mesh.shape.ranks_per_sample)
        self.dp_world_size, self.mp_world_size = by_samples.data_size(), layout.size() * mesh.shape.tensor
        self.training_dataloader: Loader | None = None
        self._curricula = Curricula(config, module)

        self._grouping = grouping = Grouping(optimizer, parameters, config)
        self._foreign = foreign = grouping.foreign
        mesh.cut(module, config.source)
        self._model, self._layout, self._mesh = Model(module, grouping.parameters()), layout, mesh
        self._end_of_forward = 0  # autograd's sequence number
        self._copies = Copies(module, self._model.tensors(), mpu if layout.size() > 1 else None)
        self._units = {owner: (_C.Unit(list(tensors)), tensors) for owner, tensors in choose_units(module).items()}
        if config.get("zero_optimization.stage") == 3:
            self._model.copy_out_of_files(tensor for _, tensors in self._units.values() for tensor in tensors)
        step = with_swapped_state(foreign, config) if foreign else None
        couples, answer = (foreign.couples_tensors, foreign.answer) if foreign else (False, None)
        schedules, wandb = self._curricula.late_bound(), wandb_monitor(config)
        native = _C.Engine(
            *(self._described(), config.native, grouping.groups, layout, schedules, step, couples, answer, wandb),
            mesh.own_pieces is not None,
        )
        self._native_or_none: _C.Engine | None = native

        self.device = native.device()
        self.monitor = Monitor(native, config)
        self._trained = {id(p) for tensors in native.group_parameters() for p in tensors}
        self._model.fit_buffers(native, config)
        self._inputs = InputCasts(module, config, native.compute_type())
        stop_recomputing(module)
        unfuse(module)
        is_on_cpu, recomputes = self.device.type == "cpu", config.get("activation_checkpointing.enabled")
        mesh.connect(module, *_C.axes_of(native))
        options = config.source, is_on_cpu, recomputes, mesh.head_axis
        self._fused = FusedLayers(module, *options) if config.fused_layers else None
        self._owes_fused_report = True
        if recomputes:
            set_recomputing(module)
        self._sharded = shard_model(self, self._units)
        self._loaders = Loaders(config, by_samples, collate_fn, self.device, self._needs_all_ranks())

        if foreign:
            foreign.attach(native, self._sharded, self._model.sparse_tables())
        grouping.go_live(native, weakref.WeakMethod(self._step_for_optimizer))
        self.basic_optimizer, self._groups = grouping.optimizer, grouping.live
        self.lr_scheduler = scheduler_for(self.basic_optimizer, scheduler, config)
        self.optimizer: Any = self.basic_optimizer
        if self.basic_optimizer and (config.zero_enabled or config.cast_type()):
            self.optimizer = DeepSpeedOptimizer(self, self.basic_optimizer)
        elif self.zero_optimization_partition_weights():
            self.optimizer = HookHolder(self)
        self._checkpoints = Checkpoints(self._model, config, grouping)
        register(self)

    def __getattr__(self, name: str) -> Any:
        try:
            return super().__getattr__(name)
        except AttributeError:
            if name.startswith("_") or "module" not in self._modules:
                raise
        found = getattr(self.module, name)
        # A rank of transformers that has finished its text must go on serving the others.
        if (
            name == "generate"
            and self._needs_all_ranks()
            and self.world_size > 1
            and hasattr(self.module, "generation_config")
        ):
            return functools.partial(found, synced_gpus=True)
        return found

    def __deepcopy__(self, memo: dict[int, Any]) -> nn.Module:
        """Returns a copy of the module, which computes as the engine does. A run cannot be copied."""
        return copy.deepcopy(self.module, memo)

    def __getstate__(self) -> NoReturn:
        raise Error("an engine cannot be pickled; pickle engine.module, or use engine.save_checkpoint")

    # The step. Its state is in the C++ engine.

    @advising_on_memory
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Calls the module, with tensor arguments on its device."""
        self._follow_optimizer()
        self._native.note_forward()
        self._loaders.activity.runs += 1
        if torch.is_grad_enabled():
            args = self._curricula.apply_length(args, kwargs, self._native.sequence_length())
        kwargs = {key: self._prepared(value) for key, value in kwargs.items()}
        with self._autocast(), self._copies.watch_forward():
            output = self._call_module(tuple(map(self._prepared, args)), kwargs)
        if self._mesh.own_pieces:
            self._end_of_forward = torch.autograd._get_sequence_nr()
        return output

    @advising_on_memory
    def backward(self, loss: Tensor, retain_graph: bool = False, scale_wrt_gas: bool = True) -> Tensor:
        """Takes a micro-batch's mean loss, and returns it divided by the accumulation steps.

        Without `scale_wrt_gas`, the loss has been divided already.
        """
        if not isinstance(loss, Tensor):
            raise Error(f"backward takes the loss as a tensor, but got {type(loss).__name__}; were labels given?")
        self._follow_optimizer()
        self._model.refuse_new_parameters()
        self._loaders.activity.runs += 1
        times = self._mesh.times_counted(loss, self._end_of_forward)
        self._native.backward(
            loss if times == 1 else loss.detach().lerp(loss, 1 / times), not scale_wrt_gas, retain_graph
        )
        return loss / self.gradient_accumulation_steps() if scale_wrt_gas else loss

    def scale(self, loss: Tensor) -> Tensor:
        """Returns the loss times the loss scale, for a loop that calls the result's own backward."""
        return self._native.scale(loss)

    @advising_on_memory
    def step(self, lr_kwargs: dict[str, Any] | None = None) -> None:
        """Ends a micro-batch. After a step's last one it clips, updates, and steps the scheduler with `lr_kwargs`."""
        updates = self.is_gradient_accumulation_boundary() or not self.managed_gradient_accumulation()
        # An optimizer that runs in Python calls its hooks itself.
        replaced = None if self._foreign else self.basic_optimizer
        run_step_hooks(replaced if updates else None, "pre")
        steps = self.global_steps
        try:
            self._end_micro_batch()
            if self.was_step_applied():
                run_step_hooks(replaced, "post")
                step_scheduler(self.lr_scheduler, lr_kwargs or {})
                self._checkpoints.is_half_stepped = False
        except BaseException:
            self._checkpoints.is_half_stepped |= self.lr_scheduler is not None and self.global_steps > steps
            raise

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Drops the gradients that `.grad` stands for. Between `step` and the next backward there are none."""
        if set_to_none:
            self._native.zero_grad()
        self.module.zero_grad(set_to_none)
        for parameter in self._model.outside.values():
            parameter.grad = None if set_to_none or parameter.grad is None else parameter.grad.zero_()

    def discard_gradients(self) -> None:
        """Drops all of the step's gradients so far, also those that `step` has taken. All ranks call."""
        self._native.discard_gradients()

    def set_gradient_accumulation_boundary(self, is_boundary: bool | None) -> None:
        """Says from now on whether a micro-batch is the last of its step. With None, the engine counts again."""
        self._native.set_accumulation_boundary(is_boundary)

    def is_gradient_accumulation_boundary(self) -> bool:
        return self._native.is_accumulation_boundary()

    def no_sync(self) -> contextlib.AbstractContextManager[None]:
        if self.zero_optimization_partition_gradients():
            raise InputError("from ZeRO stage 2 on, every backward reduces the gradients; leave no_sync out")
        return self._paused_reduction()

    @contextlib.contextmanager
    def coalesce_grad_reduction(self) -> Iterator[None]:
        """The backward calls within this add up, and the next `step` applies them."""
        with self._paused_reduction():
            yield
        self._native.end_step_early()

    # What the steps so far have done.

    @property
    def global_steps(self) -> int:
        """The number of optimizer steps, including the skipped ones."""
        return self._native.steps()

    @property
    def skipped_steps(self) -> int:
        return self._native.skipped_steps()

    @property
    def micro_steps(self) -> int:
        return self._native.micro_steps()

    @property
    def global_samples(self) -> int:
        return self.global_steps * self.train_batch_size()

    def was_step_applied(self) -> bool:
        return self._native.was_step_applied()

    def loss_scale(self) -> float:
        return self._native.loss_scale()

    def get_global_grad_norm(self) -> float:
        """Returns the last step's gradient norm, from before clipping."""
        return self._native.gradient_norm()

    def get_lr(self) -> list[float]:
        """Returns each group's learning rate for the next step."""
        return [group["lr"] for group in self.basic_optimizer.param_groups] if self.basic_optimizer else []

    def get_mom(self) -> list[Any]:
        groups = self.basic_optimizer.param_groups if self.basic_optimizer else []
        return [group.get("betas", group.get("momentum", 0.0)) for group in groups]

    def stop_signal(self) -> int:
        """Returns the signal that has asked any rank to stop, or 0. See drawbar.catch_stop_signals. All ranks call."""
        return self._native.stop_signal()

    # Data.

    def deepspeed_io(
        self,
        dataset: Any,
        batch_size: int | None = None,
        route: str = "train",
        pin_memory: bool = True,
        data_sampler: Any = None,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        num_local_io_workers: int | None = None,
        *,
        shuffle: bool | None = None,
        seed: int = 0,
    ) -> Loader:
        """Returns a loader of this rank's micro-batches. Only the route "train" follows a curriculum and shuffles."""
        options = collate_fn, pin_memory, num_local_io_workers or 0
        return self._loaders.make(self._native, dataset, batch_size, route, data_sampler, shuffle, seed, *options)

    def curriculum_seqlen(self) -> int | None:
        """Returns the sequence length that "curriculum_learning" gives the step under way."""
        self._curricula.is_applied_by_program = True
        return self._native.sequence_length()

    def set_data_post_process_func(self, post_process_func: PostProcess) -> None:
        """The function gets each training batch with the curricula's difficulties, and returns the batch to use."""
        if self.training_dataloader is None:
            raise Error("this engine has no loader; pass `training_data` to initialize")
        self._curricula.is_applied_by_program = True
        self.training_dataloader.post_process_func = post_process_func

    def set_custom_curriculum_learning_schedule(self, schedule_func_dict: Mapping[str, Callable[[int], int]]) -> None:
        """Gives each curriculum whose "schedule_type" is "custom" a function from a step, from 1, to a difficulty."""
        self._curricula.set_schedules(schedule_func_dict)

    # Checkpoints and weights. All ranks make these calls.

    def save_checkpoint(
        self,
        save_dir: Folder,
        tag: object = None,
        client_state: Mapping[str, Any] | None = None,
        save_latest: bool = True,
        exclude_frozen_parameters: bool = False,
        *,
        keep: int = 0,
    ) -> str:
        """Returns the checkpoint's folder. Of the checkpoints without a tag, the last `keep` stay; 0 keeps all."""
        self._follow_optimizer()
        options = self.lr_scheduler, dict(client_state or {}), keep, exclude_frozen_parameters, save_latest
        folder = self._checkpoints.save(self._native, save_dir, tag, *options)

        def write_script() -> None:
            is_writer = self.global_rank == 0 or self._config.get("checkpoint.use_node_local_storage")
            if is_writer and (script := zero_to_fp32.write_script(save_dir)):
                self._change_recovery_script_permissions(script)

        on_all_ranks(self._native, "writing zero_to_fp32.py", write_script)
        return folder

    def wait_for_checkpoint(self) -> None:
        """Waits until a decoupled save is whole, and raises its failure. The next save or load does the same first."""
        self._checkpoints.wait(self._native)

    def load_checkpoint(
        self,
        load_dir: Folder,
        tag: object = None,
        load_module_strict: bool = True,
        load_optimizer_states: bool = True,
        load_lr_scheduler_states: bool = True,
        load_module_only: bool = False,
        custom_load_fn: Any = None,
    ) -> tuple[str | None, dict[str, Any] | None]:
        """Returns the checkpoint's folder and its client state, or None twice if there is no checkpoint."""
        if custom_load_fn is not None:
            refuse("custom_load_fn", "take the weights from zero_to_fp32, and load them before initialize")
        options = _C.LoadOptions()
        options.tag = "" if tag is None else str(tag)
        options.is_strict, options.weights_only = load_module_strict, load_module_only
        options.restarts_optimizer = not load_optimizer_states
        self._follow_optimizer()
        theirs = self._checkpoints.open_if_of_deepspeed(self._native, load_dir, options)
        # A parameter that is frozen now needs room for the optimizer state that the checkpoint has.
        unfrozen = self._native.unfrozen_in(os.fspath(load_dir), options) if self.basic_optimizer else []
        for requires_grad in True, False:
            for parameter in unfrozen:
                parameter.requires_grad_(requires_grad)
            self._follow_optimizer()
        folder, state = self._checkpoints.load(
            self._native, load_dir, options, theirs, self.lr_scheduler, load_lr_scheduler_states
        )
        if state is not None and (own := state_of_plugin(self.basic_optimizer)) is not None:
            own.is_lost = False
        if state is not None:
            self._loaders.resume(self.training_dataloader, state, self.micro_steps, keeps_place=load_module_only)
        if theirs and not load_module_only:
            self._loaders.skip(self.training_dataloader, self.micro_steps)
        return folder, state

    def full_state_dict(self, dtype: torch.dtype | None = None) -> dict[str, Any] | None:
        """Returns the module's state_dict, whole and on the CPU, on rank 0, and None on the other ranks.

        Parameters are in `dtype`, or else in the dtype that the module has them in.
        """
        return weights.Gathering(self._model, self._native).state_dict(dtype)

    def save_weights(self, file: str | os.PathLike[str]) -> None:
        """Writes all parameters and buffers as one safetensors file, the trained ones in fp32."""
        self._model.refuse_new_parameters()
        self._model.follow_new_buffers()
        self._native.save_weights(os.fspath(file))

    def load_weights(self, file: str | os.PathLike[str]) -> None:
        """Reads a file that `save_weights` has written. A rank reads only its own shard."""
        self._model.follow_new_buffers()
        self._native.load_weights(os.fspath(file))

    def save_16bit_model(
        self, save_dir: Folder, save_filename: str = "pytorch_model.bin", exclude_frozen_parameters: bool = False
    ) -> bool:
        is_spread = self.zero_optimization_partition_weights() or self._model.has_experts() or bool(self._mesh.plan)
        weights.save_for_torch(self._model, self._native, save_dir, save_filename, exclude_frozen_parameters, is_spread)
        return True

    save_fp16_model = save_16bit_model

    def module_state_dict(self, exclude_frozen_parameters: bool = False, **options: Any) -> dict[str, Any]:
        return weights.without_frozen(self._model, self.module.state_dict(**options), exclude_frozen_parameters)

    def load_module_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        load_layer_by_layer(self.module, checkpoint["module"], strict)

    @contextlib.contextmanager
    def evaluation_weights(self) -> Iterator[None]:
        """Within this, the model has the weights that an optimizer plugin wants evaluated."""
        self._native.use_evaluation_weights(True)
        try:
            yield
        except BaseException:
            # The first cause is the one to report.
            with contextlib.suppress(Error):
                self._native.abandon_evaluation_weights()
            raise
        self._native.use_evaluation_weights(False)

    def _zero3_consolidated_16bit_state_dict(self, exclude_frozen_parameters: bool = False) -> dict[str, Any] | None:
        folder = self._config.get("zero_optimization.offload_param.nvme_path")
        wholes = Wholes(self._model.tensors(), self._native)
        gathering = weights.Gathering(self._model, self._native, exclude_frozen_parameters, wholes.add_if_adapter)
        state = gathering.swapped(folder or weights.folder_with_room(self._model))[1]
        if self._sharded:
            wholes.add_state(state or {})
            self._sharded.set_consolidated(wholes)
        return state

    _consolidated_16bit_state_dict = _zero3_consolidated_16bit_state_dict

    def _change_recovery_script_permissions(self, script: Folder) -> None:
        try:
            os.chmod(script, os.stat(script).st_mode | 0o111)
        except OSError as error:  # some shared file systems have no modes
            deepspeed_logger.info(f"{script}: cannot make it executable: {error}")

    def _get_optimizer_ckpt_name(self, *_: Any) -> str:
        refuse("file for the optimizer alone", "a checkpoint has one file for each rank")

    # The rest of DeepSpeed's calls.

    @property
    def data_parallel_group(self) -> Any:
        return data_parallel_group(self.mpu)

    @property
    def sparse_tensor_module_names(self) -> set[str]:
        tables = (nn.Embedding, nn.EmbeddingBag) if self.sparse_gradients_enabled() else ()
        return {f"{name}.weight" for name, module in self.module.named_modules() if isinstance(module, tables)}

    def compile(self, backend: Any = "inductor", compile_kwargs: Mapping[str, Any] | None = None) -> None:
        self.module.compile(**{**(compile_kwargs or {}), "backend": backend})

    def all_gather_scalar(self, value: Tensor, dp_group: Any) -> list[Tensor]:
        values = [torch.empty_like(value) for _ in range(dist.get_world_size(dp_group))]
        dist.all_gather(values, value.detach(), dp_group)
        return values

    def set_train_batch_size(self, train_batch_size: int) -> None:
        if train_batch_size != self.train_batch_size():
            refuse("batch size that changes", "use set_gradient_accumulation_boundary, and scale the loss yourself")

    def offload_states(self, *_: Any, **__: Any) -> None:
        """On a CPU, all states are in host memory already."""
        if self.device.type != "cpu":
            refuse("offload_states on a GPU", 'use the config\'s "offload_optimizer"')

    def reload_states(self, non_blocking: bool = False) -> None:
        """There is nothing to do, since `offload_states` has moved nothing."""

    def allreduce_gradients(self) -> None:
        """There is nothing to do, since `backward` and `step` reduce the gradients."""

    def empty_partition_cache(self) -> None:
        """There is nothing to do, since no all-gathered weights are kept between steps."""

    def destroy(self) -> None:
        """Clients go on using the model, or even the engine, so its memory is freed only with the last reference."""
        if saved := self._checkpoints.under_way:
            saved.wait()

    # What the rest of the package calls.

    @property
    def _native(self) -> _C.Engine:
        if self._native_or_none is None:
            raise Error("a later engine has taken over this one's model")
        return self._native_or_none

    def _call_module(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return self.module(*args, **kwargs)

    def _described(self) -> _C.NamedTensors:
        described = self._model.describe(self._grouping.parameters(), self._layout)
        described.units = [unit for unit, _ in self._units.values()]
        self._mesh.describe(described)
        return described

    def _needs_all_ranks(self) -> bool:
        """True if a forward needs ranks that have other samples."""
        return self._sharded is not None or self._mesh.shape.expert > 1

    def _follow_optimizer(self) -> None:
        """Makes a new plan if the program has unfrozen a parameter, or added some to the optimizer."""
        native, grouping = self._native, self._grouping
        if grouping.optimizer is None:
            return
        if grouping.has_changed() or native.has_unfrozen():
            self._model.refuse_new_parameters(allows_added=True)
            self._model.follow_new_buffers()
            grouping.read_changes()
            self._model.add_parameters(grouping.parameters())
            native.replan(self._described(), grouping.groups)
            self._trained = {id(p) for tensors in native.group_parameters() for p in tensors}
            grouping.follow(native)
            if self._foreign:
                self._foreign.follow(native)
            if isinstance(self.lr_scheduler, Schedule):
                self.lr_scheduler.follow_groups()
        take_assigned_state(grouping.optimizer)

    def _end_micro_batch(self) -> None:
        self._follow_optimizer()
        self._curricula.refuse_unused_length()
        self._copies.check_gradients()
        if (state := state_of_plugin(self.basic_optimizer)) is not None:
            state.before_step()
        if self._groups:
            self._groups.send_changes(self._native)
        if not self._native.step():
            return
        # `_opt_called` keeps torch's schedulers from warning that the optimizer has not stepped.
        vars(self.basic_optimizer).update(overflow=self._native.was_step_skipped(), _opt_called=True)
        if self._fused and self._owes_fused_report:
            self._owes_fused_report = False
            for line in self._fused.notes():
                _C.note(line)

    def _step_for_optimizer(self) -> None:
        """Runs optimizer.step(). As in PyTorch, it applies any gradients so far, and steps no scheduler."""
        self._follow_optimizer()
        if self._native.has_gradients():
            self._native.end_step_early()
            self._end_micro_batch()

    @contextlib.contextmanager
    def _paused_reduction(self) -> Iterator[None]:
        self._native.pause_reduction()
        try:
            yield
        finally:
            self._native.resume_reduction()

    def _autocast(self) -> contextlib.AbstractContextManager[Any]:
        dtype = self.torch_autocast_dtype()
        return torch.autocast(self.device.type, dtype) if dtype else contextlib.nullcontext()

    def _prepared(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        return self._inputs.prepare(value if value.device == self.device else _C.to_device(value, self.device))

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
        """Leaves the module as a plain one. The all-gathered memory outlives the engine."""
        self._gather([tensor for tensor in self._model.tensors().values() if id(tensor) in self._model.names])
        if self._sharded:
            self._sharded.unwrap(self._model.tensors().values())
        self._native_or_none = self._fused = None
