"""zero.Init, and GatheredParameters for before and after `initialize`."""

import copy
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.modules import module as module_hooks
from torch.utils import _pytree as pytree

from drawbar import _C, _full_values
from drawbar._config import named_type, value_at
from drawbar._deepspeed import comm
from drawbar._deepspeed import config as configs
from drawbar._deepspeed.errors import refuse
from drawbar._deepspeed.partition import Partition, is_split, mark, partitions
from drawbar._engine import engine_of
from drawbar._errors import InputError
from drawbar._kept_in_fp32 import kept_in_fp32

# While a model is being built, its most recently used parameters stay whole, up to this size.
MOST_WHOLE_BYTES = 64 << 20

_building: list["Init"] = []


class Init:
    """Parameters that are made within this context are shared out over the ranks, with the first one's values."""

    def __init__(
        self,
        module: nn.Module | None = None,
        data_parallel_group: Any = None,
        mem_efficient_linear: bool = True,
        remote_device: str | None = None,
        pin_memory: bool = False,
        config_dict_or_path: Any = None,
        config: Any = None,
        enabled: bool = True,
        dtype: torch.dtype | None = None,
        mpu: Any = None,
        zero_quantized_weights: bool = False,
        zero_quantized_nontrainable_weights: bool = False,
        **tuning: Any,
    ) -> None:
        self._is_enabled = enabled
        if not enabled:
            return
        if zero_quantized_weights or zero_quantized_nontrainable_weights:
            refuse("quantized weights", "leave that argument of zero.Init out")
        comm.init_distributed()
        source = config if config_dict_or_path is None else config_dict_or_path
        given = None if source is None else configs.read(source)
        offload = remote_device or (given and value_at(given, "zero_optimization.offload_param.device"))
        group = data_parallel_group or (mpu and mpu.get_data_parallel_group()) or dist.group.WORLD
        dtype = dtype or (named_type(given) if given else None)
        store = _C.WeightStore.open(given) if given and offload == "nvme" else None
        self._options = group, dtype, offload in ("cpu", "nvme"), store
        self._config, self._dtype = given, dtype
        self._modules: dict[int, nn.Module] = {}
        self._whole: dict[Tensor, int] = {}  # with their bytes, the latest last
        self._set_aside: dict[Tensor, type] = {}  # with their own classes
        if module is not None:
            self._split_all([module])

    def __enter__(self) -> None:
        if not self._is_enabled:
            return
        _building.append(self)
        if len(_building) == 1:
            self._hooks = [
                module_hooks.register_module_parameter_registration_hook(self._on_parameter),
                # A deep copy registers no parameters.
                module_hooks.register_module_module_registration_hook(self._on_module),
            ]

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        if not self._is_enabled or (_building.pop() and _building):
            return
        for hook in self._hooks:
            hook.remove()
        for parameter, own_class in self._set_aside.items():
            parameter.__class__ = own_class
        modules = list(self._modules.values())
        self._modules, self._whole, self._set_aside = {}, {}, {}
        if failure is None:
            self._split_all(modules)

    def _on_module(self, parent: nn.Module, name: str, child: nn.Module | None) -> None:
        self._modules[id(parent)] = parent

    def _on_parameter(self, module: nn.Module, name: str, parameter: Tensor | None) -> None:
        self._modules[id(module)] = module
        if parameter is not None and parameter not in partitions and self._adopt(parameter):
            self._use([*module.parameters(recurse=False), parameter])

    def _adopt(self, parameter: Tensor) -> bool:
        is_expert = getattr(parameter, "allreduce", True) is False
        if nn.parameter.is_lazy(parameter) or is_expert or engine_of(parameter):
            return False
        if parameter.is_meta or not parameter.is_floating_point() or parameter.numel() == 0:
            return False
        partitions[parameter] = Partition(*self._options)
        mark(parameter)
        return True

    def _use(self, parameters: Iterable[Tensor]) -> None:
        """Makes them whole, and splits those that have not been used for the longest."""
        used = {p for p in parameters if p in partitions}
        for parameter in sorted(used, key=_id_of):
            if parameter in self._set_aside:
                parameter.__class__ = self._set_aside.pop(parameter)
            partitions[parameter].join(parameter)
            self._whole.pop(parameter, None)
            self._whole[parameter] = parameter.nbytes
        excess = sum(self._whole.values()) - MOST_WHOLE_BYTES
        for parameter in list(self._whole) if excess > 0 else ():
            if excess > 0 and parameter not in used and partitions[parameter].users == 0:
                excess -= self._whole.pop(parameter)
                partitions[parameter].split(parameter, 0)
                self._set_aside[parameter] = type(parameter)
                parameter.__class__ = type("SplitParameter", (_JoinedOnUse, type(parameter)), {})

    def _split_all(self, modules: list[nn.Module]) -> None:
        children = {child for module in modules for child in module.children()}
        roots = (module for module in modules if module not in children)
        kept = {tensor for root in roots for tensor in kept_in_fp32(root, self._config, self._dtype)}
        for tensor in kept:
            tensor.data = tensor.data.float()
        for parameter in nn.ModuleList(modules).parameters():
            is_due = parameter in partitions or self._adopt(parameter)
            if is_due and parameter in kept:
                partitions[parameter].dtype = torch.float32
            if is_due and not is_split(parameter) and partitions[parameter].users == 0:
                partitions[parameter].split(parameter, 0)


class _JoinedOnUse:
    """For a parameter that is split while its model is being built, since a parent may still initialize it."""

    @classmethod
    def __torch_function__(cls, function: Any, _: object, args: Any = (), kwargs: Any = None) -> Any:
        _building[0]._use(value for value in pytree.tree_leaves((args, kwargs)) if isinstance(value, nn.Parameter))
        return function(*args, **kwargs or {})

    def __deepcopy__(self: Any, memo: dict[int, Any]) -> Any:
        _building[0]._use([self])
        return copy.deepcopy(self, memo)

    def __hash__(self) -> int:
        return id(self)


def _id_of(parameter: Tensor) -> int:
    return int(vars(parameter)["ds_id"])


class GatheredParameters(_full_values.GatheredParameters):
    def __init__(
        self,
        params: Tensor | Iterable[Tensor] | None,
        modifier_rank: int | None = None,
        fwd_module: nn.Module | None = None,
        enabled: bool = True,
    ) -> None:
        given = _full_values.tensors_among(params if enabled else None)
        super().__init__(given, modifier_rank)
        # transformers passes a set, whose order differs between the ranks.
        self._partitioned = sorted({p for p in given if p in partitions}, key=_id_of)

    def __enter__(self) -> None:
        super().__enter__()
        if _building:
            _building[0]._use(self._partitioned)
        for parameter in self._partitioned:
            partitions[parameter].users += 1
            partitions[parameter].join(parameter)

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        source = None if failure else self._modifier_rank
        for parameter in filter(partitions.__contains__, self._partitioned):
            partition = partitions[parameter]
            partition.users -= 1
            if partition.users == 0 and not _building:
                partition.split(parameter, source)
            elif source is not None:
                values = parameter.data.to(comm.get_accelerator().current_device_name()).contiguous()
                dist.broadcast(values, group=partition.group, group_src=source)
                parameter.data.copy_(values)
        super().__exit__(failure)


def zero_wrapper_for_fp_tensor_constructor(
    fn: Callable[..., Tensor], target_fp_dtype: torch.dtype
) -> Callable[..., Tensor]:
    """transformers replaces this to keep buffers in fp32. Drawbar's zero.Init casts none, so it never calls this."""

    def construct(*args: Any, **kwargs: Any) -> Tensor:
        tensor = fn(*args, **kwargs)
        return tensor.to(target_fp_dtype) if tensor.is_floating_point() else tensor

    return construct


def unwrap_model_for_generation(model: nn.Module) -> GatheredParameters:
    return GatheredParameters(model.parameters())


def register_external_parameter(module: nn.Module, parameter: Tensor) -> None:
    """Only checks: the engine gathers a parameter wherever a forward uses it."""
    if not isinstance(parameter, nn.Parameter):
        raise InputError(f"register_external_parameter takes a Parameter, but got a {type(parameter).__name__}")
