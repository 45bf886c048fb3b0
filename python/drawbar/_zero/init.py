"""zero.Init, which shards a model's parameters while it is being built."""

import contextlib
import itertools
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.modules import module as module_hooks
from torch.overrides import TorchFunctionMode
from torch.utils import _pytree as pytree

from drawbar import _C
from drawbar._config.resolved import resolve_for_weights
from drawbar._config.source import read_config
from drawbar._engine.dtypes import is_packed, kept_in_fp32
from drawbar._engine.registry import engine_of
from drawbar._errors import Error, refuse
from drawbar._parallel.distributed import current_device, from_all_ranks, init_distributed
from drawbar._parallel.distributed import data_parallel_group as group_of
from drawbar._zero.guard import CONVERSIONS, Guard, is_sharded, mark, needs_values, without_values
from drawbar._zero.initializers import Call, Initializer, is_for_missing_weights
from drawbar._zero.shares import Share, is_only_user, shares

# While a model is being built, its most recently used parameters stay whole, up to this size.
MOST_WHOLE_BYTES = 64 << 20

SANITY_CHECKS = "zero_optimization.enable_sanity_checks"

_VIEWS = {"__get__", "__getitem__", "detach", "narrow", "t", "transpose"}
_ASSIGNMENTS = {"__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__", "__idiv__"}
_ORIGIN = "_drawbar_origin"  # of a view without values: its parameter, and the calls that lead from there to it

building: list["Init"] = []  # the contexts that are open, the outermost first


class Init:
    """Parameters that are made within this context are sharded over the ranks, with the first rank's values."""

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
        init_distributed()
        source = config if config_dict_or_path is None else config_dict_or_path
        given = None if source is None else read_config(source)
        self._config = resolve_for_weights(given) if given else None
        self._dtype = dtype or (self._config.cast_type() if self._config else None)
        offload = remote_device or (self._config and self._config.get("zero_optimization.offload_param.device"))
        store = _C.WeightStore.open(given) if given and offload == "nvme" else None
        self._options = data_parallel_group or group_of(mpu), self._dtype, offload in ("cpu", "nvme"), store
        self._modules: dict[int, nn.Module] = {}
        self._whole: dict[Tensor, int] = {}  # with their bytes, the most recently used last
        if module is not None:
            self._shard_all([module], [])

    def __enter__(self) -> None:
        if not self._is_enabled:
            return
        building.append(self)
        if len(building) == 1:
            self._hooks = [
                module_hooks.register_module_parameter_registration_hook(self._on_parameter),
                # A deep copy registers no parameters.
                module_hooks.register_module_module_registration_hook(self._on_module),
            ]
            self._device = contextlib.ExitStack()
            if current_device().type != "cpu":
                self._device.enter_context(_FactoriesOnGpu())

    def __exit__(self, failure: type[BaseException] | None, *_: object) -> None:
        if not self._is_enabled or (building.pop() and building):
            return
        self._device.close()
        for hook in self._hooks:
            hook.remove()
        modules, whole = list(self._modules.values()), list(self._whole)
        self._modules, self._whole = {}, {}
        if failure is None:
            self._shard_all(modules, whole)

    def use(self, parameters: Iterable[Tensor]) -> None:
        """All-gathers these parameters, and shards those that have not been used for the longest."""
        used = {p for p in parameters if p in shares}
        for parameter in in_common_order(used):
            shares[parameter].gather(parameter)
            self._whole.pop(parameter, None)
            self._whole[parameter] = parameter.nbytes
        excess = sum(self._whole.values()) - MOST_WHOLE_BYTES
        idle = [p for p in self._whole if p not in used and shares[p].users == 0] if excess > 0 else []
        for parameter in self._without_views(idle) if idle else ():
            if excess > 0:
                excess -= self._whole.pop(parameter)
                shares[parameter].shard(parameter, 0)

    def _without_views(self, parameters: list[Tensor]) -> list[Tensor]:
        """A constructor may yet write through a view that it holds, on any rank, so such a parameter stays whole."""
        is_free = torch.tensor(list(map(is_only_user, parameters)), dtype=torch.int32, device=current_device())
        dist.all_reduce(is_free, dist.ReduceOp.MIN, self._options[0])
        return list(itertools.compress(parameters, is_free.tolist()))

    def _on_module(self, parent: nn.Module, name: str, child: nn.Module | None) -> None:
        self._modules[id(parent)] = parent

    def _on_parameter(self, module: nn.Module, name: str, parameter: Tensor | None) -> None:
        self._modules[id(module)] = module
        if parameter is not None and parameter not in shares and self._adopt(parameter):
            self.use([*module.parameters(recurse=False), parameter])

    def _adopt(self, parameter: Tensor) -> bool:
        is_expert = getattr(parameter, "allreduce", True) is False
        if nn.parameter.is_lazy(parameter) or is_expert or engine_of(parameter):
            return False
        if parameter.is_meta or is_packed(parameter) or parameter.numel() == 0:
            return False
        shares[parameter] = Share(_guard, *self._options)
        shares[parameter].needs_modifier_rank = bool(self._config and self._config.get(SANITY_CHECKS))
        mark(parameter)
        return True

    def _shard_all(self, modules: list[nn.Module], others: list[Tensor]) -> None:
        children = {child for module in modules for child in module.children()}
        roots = (module for module in modules if module not in children)
        kept = {tensor for root in roots for tensor in kept_in_fp32(root, self._config, self._dtype)}
        for tensor in kept:
            tensor.data = tensor.data.float()
        for parameter in *nn.ModuleList(modules).parameters(), *others:
            is_due = parameter in shares or self._adopt(parameter)
            if is_due and parameter in kept:
                shares[parameter].dtype = torch.float32
            if is_due and not is_sharded(parameter) and shares[parameter].users == 0:
                shares[parameter].shard(parameter, 0)


def in_common_order(parameters: Iterable[Tensor]) -> list[Tensor]:
    """A set's order differs between the ranks, and their collectives must not."""
    return sorted(parameters, key=lambda parameter: int(vars(parameter)["ds_id"]))


class _FactoriesOnGpu(TorchFunctionMode):
    """As under DeepSpeed, these functions make their tensors on the GPU. Models count on that for plain attributes."""

    FACTORIES = (torch.arange, torch.empty, torch.eye, torch.full, torch.ones, torch.randn, torch.tensor, torch.zeros)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        # A generator or an output has a device of its own, and so may the program's default.
        is_free = function in self.FACTORIES and all(kwargs.get(key) is None for key in ("device", "generator", "out"))
        if is_free and torch.get_default_device().type == "cpu" and not kwargs.get("pin_memory"):
            kwargs = kwargs | {"device": current_device()}
        return function(*args, **kwargs)


class _InitGuard(Guard):
    """While a model is being built, a use all-gathers the parameter. After that, perhaps not all ranks make it."""

    def on_use(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name = function.__name__
        target: Any = args[0] if args else kwargs.get("tensor")
        if building and needs_values(function):
            building[0].use(value for value in pytree.tree_leaves((args, kwargs)) if isinstance(value, nn.Parameter))
        if not is_sharded(target) or not needs_values(function):
            return super().on_use(function, args, kwargs)
        call = Call.of(function, args, kwargs)
        parameter, views = (target, ()) if target in shares else vars(target).get(_ORIGIN, (None, ()))
        if name in _VIEWS:
            view = function(*args, **kwargs)
            vars(view)[_ORIGIN] = parameter, (*views, call)
            return self.put_on(view)
        if name in CONVERSIONS:
            like = function(target.new_empty(0), *args[1:], **kwargs)
            is_same = (like.dtype, like.device) == (target.dtype, target.device)
            return target if is_same else self.put_on(without_values(like, target.shape))
        # A cast of the model ends in this assignment to `.data`.
        if name == "__set__" and is_sharded(args[1]) and args[1].shape == target.shape:
            return function(*args)
        # transformers compares two weights on all ranks before it ties them.
        if name == "equal" and all(value in shares for value in args):
            return self._are_equal(*args)
        if name in _ASSIGNMENTS or (name.endswith("_") and not name.endswith("__")):
            if is_for_missing_weights():
                return target
            if parameter is not None and parameter in shares and not any(one.has_tensors() for one in (*views, call)):
                self._initialize(parameter, views, call)
                return target
        return super().on_use(function, args, kwargs)

    def require_values(self, tensor: Tensor) -> None:
        raise Error(
            f"zero.Init has sharded this parameter of shape {tuple(tensor.shape)}; use it within "
            "zero.GatheredParameters, and run the model only after initialize"
        )

    def deep_copy(self, tensor: Any, memo: dict[int, Any]) -> Any:
        if tensor not in shares:
            self.require_values(tensor)
        return memo.setdefault(id(tensor), shares[tensor].copy_with(tensor))

    def _initialize(self, parameter: Tensor, views: tuple[Call, ...], call: Call) -> None:
        initializer = Initializer(parameter, views, call)
        if not initializer.changes_only_values or not is_sharded(parameter):
            self.require_values(parameter)
        shares[parameter].initializers += (initializer,)

    @staticmethod
    def _are_equal(first: Any, second: Any) -> bool:
        for parameter in first, second:
            if shares[parameter].initializing_rank() is not None:
                shares[parameter].gather(parameter)
                shares[parameter].shard(parameter, None)
        is_equal = first.shape == second.shape and torch.equal(shares[first].own(first), shares[second].own(second))
        return all(from_all_ranks(is_equal, shares[first].group))


_guard = _InitGuard()
