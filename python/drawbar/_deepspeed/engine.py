"""Drawbar's engine with the calls, the loader and the checkpoint folders of DeepSpeed's."""

import contextlib
import functools
import inspect
import os
import tempfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.utils.data import DistributedSampler, IterableDataset

from drawbar import _C
from drawbar._deepspeed import comm, stage_3, zero_to_fp32
from drawbar._deepspeed.config import DeepSpeedConfig
from drawbar._deepspeed.data import DeepSpeedDataLoader
from drawbar._deepspeed.errors import UsageError, refuse
from drawbar._deepspeed.getters import ConfigGetters
from drawbar._deepspeed.gradients import ShownGradients, requiring_gradients
from drawbar._deepspeed.lr_schedules import Schedule
from drawbar._deepspeed.moe import has_moe_layers
from drawbar._deepspeed.optimizer import DeepSpeedOptimizer, HookHolder
from drawbar._deepspeed.partition import is_split, partitions
from drawbar._deepspeed.swapped_state import SwappedState
from drawbar._deepspeed.utils import Monitor, logger, replace_file
from drawbar._distributed import from_all_ranks
from drawbar._engine import Engine
from drawbar._errors import Error
from drawbar._full_values import GatheredParameters

EPOCH = "drawbar.epoch"  # in the client state: the whole passes of the engine's loader

MONITORS = ("tensorboard", "csv_monitor", "wandb")

Folder = str | os.PathLike[str]


class DeepSpeedEngine(ConfigGetters, Engine):
    def __init__(self, settings: DeepSpeedConfig, mpu: Any, collate_fn: Any, *arguments: Any) -> None:
        """deepspeed.initialize makes one. The `arguments` are Engine's."""
        Engine.__init__(self, *arguments)
        self._config, self.config, self.mpu, self.collate_fn = settings, settings._param_dict, mpu, collate_fn
        self.data_parallel_group, self.dp_world_size = comm.data_parallel_group(), settings.world_size
        self.mp_world_size = self.world_size // self.dp_world_size
        self.micro_steps = 0
        self.monitor = Monitor(self._native, any(block in settings.resolved for block in MONITORS))
        self.basic_optimizer = self._optimizer
        self._checkpoints.is_lenient = True
        self._boundary = None if self.managed_gradient_accumulation() else False
        self._is_in_no_sync = self._is_coalesced = self._was_step_applied = False
        self._micro_batch: set[str] = set()  # the calls that it has seen
        self._shown = ShownGradients()

        kinds = {one.kind for one in inspect.signature(self.module.forward).parameters.values()}
        self._knows_seqlen |= inspect.Parameter.VAR_KEYWORD in kinds
        if self._input_type != torch.float32 and not self._given("fp16", "auto_cast"):
            self._input_type = None
        tables = (nn.Embedding, nn.EmbeddingBag) if self.sparse_gradients_enabled() else ()
        self.sparse_tensor_module_names = {
            f"{name}.weight" for name, module in self.module.named_modules() if isinstance(module, tables)
        }
        if self._optimizer and (self.zero_optimization() or self._native.precision_type() != torch.float32):
            self.optimizer = DeepSpeedOptimizer(self, self._optimizer)
        if self.zero_optimization_stage() == 3:
            stage_3.attach(self)
            self.optimizer = self.optimizer or HookHolder(self)  # type: ignore[assignment]
            self._checkpoints.keeps_each_ranks_state = True

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        self._micro_batch.add("forward")
        return super().forward(*args, **kwargs)

    def backward(  # type: ignore[override]
        self, loss: Tensor, retain_graph: bool = False, scale_wrt_gas: bool = True
    ) -> Tensor:
        self._require_optimizer("backward")
        self._shown.hide()
        self._native.set_accumulation_boundary(False if self._is_in_no_sync else self._boundary)
        with requiring_gradients(self._must_be_used()):
            super().backward(loss, retain_graph, scale_wrt_gas)
        self._micro_batch.add("backward")
        self._show_gradients()
        self._native.set_accumulation_boundary(self._boundary)
        return loss / self.gradient_accumulation_steps() if scale_wrt_gas else loss

    def scale(self, loss: Tensor) -> Tensor:
        """For a loop that calls the result's own backward."""
        self._require_optimizer("scale")
        if loss.numel() != 1:
            raise UsageError("scale takes a loss of one element; take the mean first")
        self._micro_batch.add("scale")
        return loss.float() * self._native.next_loss_scale()

    def _end_micro_batch(self, ends_step: bool) -> bool:
        self._require_optimizer("step")
        if self._is_in_no_sync:
            raise UsageError("step was called within no_sync or coalesce_grad_reduction; call it after that context")
        self._shown.hide()
        ends_step = ends_step or self._is_coalesced or not self.managed_gradient_accumulation()
        if "backward" not in self._micro_batch:
            self._take_plain_gradients()
        self._micro_batch.clear()
        has_ended = super()._end_micro_batch(ends_step)
        self._is_coalesced = False
        self._was_step_applied = has_ended and not self._native.was_step_skipped()
        self.micro_steps += 1
        return has_ended

    def was_step_applied(self) -> bool:
        return self._was_step_applied

    def zero_grad(self, set_to_none: bool = True) -> None:
        """From stage 2 on, DeepSpeed's gradients have left `.grad` and so stay, which loops rely on."""
        self._shown.hide()
        self.module.zero_grad()
        if self.zero_optimization_stage() < 2:
            self._native.discard_gradients()

    def set_gradient_accumulation_boundary(self, is_boundary: bool | None) -> None:
        if not self.managed_gradient_accumulation():
            raise UsageError('without "managed_gradient_accumulation", `step` ends a step; leave the boundary alone')
        super().set_gradient_accumulation_boundary(is_boundary)

    @contextlib.contextmanager
    def no_sync(self) -> Iterator[None]:
        if self.zero_optimization_stage() >= 2:
            raise UsageError("from ZeRO stage 2 on, every backward reduces the gradients; leave no_sync out")
        with self._within_step():
            yield

    @contextlib.contextmanager
    def coalesce_grad_reduction(self) -> Iterator[None]:
        """The backward calls within this add up, and the next `step` applies them."""
        with self._within_step():
            yield
        self._is_coalesced = True

    @contextlib.contextmanager
    def _within_step(self) -> Iterator[None]:
        if self._is_in_no_sync:
            raise UsageError("no_sync and coalesce_grad_reduction do not nest; leave the first context first")
        self._is_in_no_sync = True
        try:
            yield
        finally:
            self._is_in_no_sync = False

    def allreduce_gradients(self) -> None:
        """`backward` and `step` see to that."""

    def empty_partition_cache(self) -> None:
        """No gathered weights are kept between steps."""

    def destroy(self) -> None:
        """Clients go on using the model, or even the engine. So its memory is freed with the last reference."""
        self._shown.hide()

    def compile(self, backend: Any = "inductor", compile_kwargs: Mapping[str, Any] | None = None) -> None:
        self.module.compile(**{**(compile_kwargs or {}), "backend": backend})

    def get_mom(self) -> list[Any]:
        groups = self._optimizer.param_groups if self._optimizer else []
        return [group.get("betas", group.get("momentum", 0.0)) for group in groups]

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
        """`offload_states` has moved nothing."""

    def deepspeed_io(  # type: ignore[override]
        self,
        dataset: Any,
        batch_size: int | None = None,
        route: str = "train",
        pin_memory: bool = True,
        data_sampler: Any = None,
        collate_fn: Callable[[list[Any]], Any] | None = None,
        num_local_io_workers: int | None = None,
    ) -> Any:
        options: dict[str, Any] = {
            "collate_fn": collate_fn or self.collate_fn,
            "pin_memory": pin_memory and self.device.type != "cpu",
            "num_local_io_workers": num_local_io_workers or 0,
        }
        if route == "train" and self.curriculum_learning_enabled():
            return super().deepspeed_io(dataset, **options)
        if data_sampler is None and not isinstance(dataset, IterableDataset):
            place = (self.dp_world_size, dist.get_rank(self.data_parallel_group)) if route == "train" else (1, 0)
            data_sampler = DistributedSampler(dataset, *place, shuffle=route == "train")
        size = batch_size or self.train_micro_batch_size_per_gpu()
        return DeepSpeedDataLoader(
            dataset, data_sampler, batch_size=size, drop_last=self.dataloader_drop_last(), **options
        )

    def set_data_post_process_func(self, post_process_func: Callable[[Any, Any], Any]) -> None:
        super().set_data_post_process_func(lambda batch, now: post_process_func(batch, {"current_difficulties": now}))

    def save_checkpoint(  # type: ignore[override]
        self,
        save_dir: Folder,
        tag: object = None,
        client_state: Mapping[str, Any] | None = None,
        save_latest: bool = True,
        exclude_frozen_parameters: bool = False,
    ) -> bool:
        name = f"global_step{self.global_steps}" if tag is None else str(tag)
        if not save_dir:
            raise UsageError("save_checkpoint needs a folder as `save_dir`")
        if len(set(names := from_all_ranks(name))) > 1:
            if str(self._given("checkpoint", "tag_validation")).lower() == "fail":
                raise UsageError(f"the ranks give the tags {sorted(set(names))}; give all the same")
            _C.warn("the ranks give different tags, and the checkpoint gets that of rank 0")
        name = names[0]
        if not Path(name).parts or Path(name).is_absolute() or ".." in Path(name).parts:
            raise UsageError(f'the tag "{name}" names no subfolder of {save_dir}; choose another')
        state = dict(client_state or {})
        if sampler := self._sampler():
            state[EPOCH] = sampler.epoch
        super().save_checkpoint(Path(save_dir, name), name, state, exclude_frozen_parameters=exclude_frozen_parameters)
        if self.global_rank == 0:
            if not (script := Path(save_dir, "zero_to_fp32.py")).exists():
                replace_file(script, lambda file: file.write_text(zero_to_fp32.SCRIPT))
                self._change_recovery_script_permissions(script)
            if save_latest:
                replace_file(Path(save_dir, "latest"), lambda file: file.write_text(name))
        dist.barrier()
        return True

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
        if custom_load_fn is not None:
            refuse("custom_load_fn", "take the weights from zero_to_fp32, and load them before initialize")
        self._shown.hide()
        choices = load_module_strict, load_optimizer_states, load_lr_scheduler_states, load_module_only
        folder, state = super().load_checkpoint(load_dir, tag, *choices)
        if state is None:
            _C.warn(f"{load_dir}: it holds no checkpoint, so nothing is loaded")
            return None, None
        epoch = state.pop(EPOCH, 0)
        self._micro_batch.clear()
        if not load_module_only:
            self.micro_steps = self.global_steps * self.gradient_accumulation_steps()
            if sampler := self._sampler():
                sampler.set_epoch(epoch)
            # In a checkpoint of drawbar.initialize's, the config's scheduler follows from the steps alone.
            schedule = self.lr_scheduler
            if load_lr_scheduler_states and isinstance(schedule, Schedule) and schedule.last_batch_iteration == -1:
                schedule.step(self.global_steps - self.skipped_steps - 1)
        return folder, state

    def module_state_dict(self, exclude_frozen_parameters: bool = False, **options: Any) -> dict[str, Any]:
        return self._without_frozen(self.module.state_dict(**options), exclude_frozen_parameters)

    def load_module_state_dict(self, checkpoint: Mapping[str, Any], strict: bool = True) -> None:
        with GatheredParameters(self.module.parameters()):
            self.module.load_state_dict(checkpoint["module"], strict)

    def _zero3_consolidated_16bit_state_dict(self, exclude_frozen_parameters: bool = False) -> dict[str, Any] | None:
        if folder := self._config.resolved.get("zero_optimization", {}).get("offload_param", {}).get("nvme_path"):
            return self._swapped_state(folder, exclude_frozen_parameters)[1]
        state = self.full_state_dict()
        return state and self._without_frozen(state, exclude_frozen_parameters)

    def save_16bit_model(
        self, save_dir: Folder, save_filename: str = "pytorch_model.bin", exclude_frozen_parameters: bool = False
    ) -> bool:
        path = Path(save_dir, save_filename)
        if self.zero_optimization_stage() == 3 or has_moe_layers(self.module)[0]:
            swapped, state = self._swapped_state(save_dir, exclude_frozen_parameters)
            if swapped and state is not None:
                replace_file(path, functools.partial(swapped.save, state))
            dist.barrier()
        # Here scripts may call this on rank 0 alone.
        elif self.global_rank == 0:
            Path(save_dir).mkdir(parents=True, exist_ok=True)
            replace_file(path, functools.partial(torch.save, self.module_state_dict(exclude_frozen_parameters)))
        return True

    save_fp16_model = save_16bit_model

    def _describe(self, trained: list[Tensor], layout: _C.ModelParallel) -> _C.NamedTensors:
        described = super()._describe(trained, layout)
        for parameter in filter(is_split, self.module.parameters()):
            described.defer(parameter, functools.partial(_take_values, parameter))
        return described

    def _hand_back_weights(self) -> None:
        super()._hand_back_weights()
        super().destroy()
        stage_3.detach(self)

    def _require_optimizer(self, call: str) -> None:
        if self._optimizer is None:
            raise UsageError(f"{call} was called, but this engine has nothing to train; give it an optimizer")

    def _must_be_used(self) -> dict[Tensor, str]:
        if self._given("zero_optimization", "ignore_unused_parameters") is not False:
            return {}
        return {p: self._name_of(p) for p in self.module.parameters() if self._trains(p) and p.requires_grad}

    def _show_gradients(self) -> None:
        if self.zero_optimization_stage() == 0 and self._native.is_accumulation_boundary():
            self._shown.show(self._native)

    def _take_plain_gradients(self) -> None:
        """Those from the loss's own backward."""
        if self._micro_batch & {"forward", "scale"} == {"forward"} and self._native.next_loss_scale() != 1:
            raise Error("the loss has not been scaled; call engine.backward(loss), or engine.scale(loss).backward()")
        self._native.take_gradients()
        self._micro_batch.add("take")

    def _collect_gradients(self) -> bool:
        """Has the engine hold all of this step's gradients so far, and says whether there are any."""
        if self._shown:
            self._shown.hide()
            self._show_gradients()
        elif "backward" not in self._micro_batch and any(
            p.grad is not None for p in self.module.parameters() if self._trains(p)
        ):
            self._take_plain_gradients()
        is_within_step = self.managed_gradient_accumulation() and self.micro_steps % self.gradient_accumulation_steps()
        return bool(self._micro_batch & {"backward", "take"} or is_within_step)

    def _sampler(self) -> DistributedSampler[Any] | None:
        sampler = getattr(self.training_dataloader, "data_sampler", None)
        return sampler if isinstance(sampler, DistributedSampler) else None

    def _swapped_state(
        self, folder: Folder, excludes_frozen: bool
    ) -> tuple[SwappedState | None, dict[str, Any] | None]:
        """Both are None on ranks other than 0."""
        if self.global_rank != 0:
            return None, self.full_state_dict()
        Path(folder).mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder) as file:
            swapped = SwappedState(file)
            state = self._full_state_dict(None, swapped.add) or {}
            return swapped, swapped.mapped(self._without_frozen(state, excludes_frozen))

    def _without_frozen(self, state: dict[str, Any], is_wanted: bool) -> dict[str, Any]:
        named = self.module.named_parameters(remove_duplicate=False) if is_wanted else ()
        frozen = {name for name, parameter in named if not parameter.requires_grad}
        return {name: value for name, value in state.items() if name not in frozen}

    def _change_recovery_script_permissions(self, script: Folder) -> None:
        try:
            os.chmod(script, os.stat(script).st_mode | 0o111)
        except OSError as error:  # some shared file systems have no modes
            logger.info(f"{script}: cannot make it executable: {error}")

    def _get_optimizer_ckpt_name(self, *_: Any) -> str:
        refuse("file for the optimizer alone", "a checkpoint has one file for each rank")


def autocast_if_enabled(engine: DeepSpeedEngine) -> contextlib.AbstractContextManager[Any]:
    return engine._autocast()


def _take_values(parameter: Tensor) -> Tensor:
    values: Tensor = partitions.pop(parameter).take_values(parameter)
    return values
