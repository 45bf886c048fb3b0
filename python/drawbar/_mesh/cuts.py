"""Replaces a model's parameters by this rank's parts of them, and remembers the whole that each belongs to."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from drawbar._errors import Error, InputError
from drawbar._parallel.distributed import current_device
from drawbar._zero.guard import is_sharded, remove_guard, without_values
from drawbar._zero.lazy import ShardedTensor, call_on_lazy, name_storage, needs_memory
from drawbar._zero.shares import hand_to_engine, shares

# A module has its `Cuts` under this name, since a deep copy drops a parameter's attributes. A parameter has its `Cut`.
_MARK = "_drawbar_cut"


@dataclass(frozen=True)
class Cut:
    """The part number `index` of `count` equal ones, along the dimension `dim`."""

    dim: int
    index: int
    count: int

    def part_of(self, whole: Tensor) -> Tensor:
        return whole.chunk(self.count, self.dim)[self.index]

    def whole_shape(self, part: Tensor) -> list[int]:
        return [size * self.count if dim == self.dim else size for dim, size in enumerate(part.shape)]

    def offsets(self, part: Tensor) -> list[int]:
        return [size * self.index if dim == self.dim else 0 for dim, size in enumerate(part.shape)]


@dataclass
class Cuts:
    """What is cut of one module: its own parameters, and the attributes that give their sizes."""

    parameters: dict[str, Cut] = field(default_factory=dict)
    sizes: dict[str, int] = field(default_factory=dict)  # each with what it is divided by


Plan = dict[nn.Module, Cuts]


def cut_of(parameter: Tensor) -> Cut | None:
    return vars(parameter).get(_MARK)


def whole_shape(parameter: Tensor) -> torch.Size:
    return torch.Size(cut.whole_shape(parameter)) if (cut := cut_of(parameter)) else parameter.shape


def own_part(parameter: Tensor, values: Tensor) -> Tensor:
    """Takes values for the whole of the parameter, or for this rank's part."""
    cut, shape = cut_of(parameter), whole_shape(parameter)
    return cut.part_of(values.reshape(shape)) if cut and values.numel() == shape.numel() else values


def whole_size(module: nn.Module, attribute: str) -> int:
    return int(getattr(module, attribute) * vars(module).get(_MARK, Cuts()).sizes.get(attribute, 1))


def parameters_in(plan: Plan) -> Iterator[tuple[Tensor, Cut]]:
    for module, cuts in plan.items():
        yield from ((module.get_parameter(key), cut) for key, cut in cuts.parameters.items())


def is_cut_already(model: nn.Module, plan: Plan) -> bool:
    """True if an earlier engine has made these very cuts. Other cuts cannot be undone, so they raise."""
    made = {module: vars(module)[_MARK] for module in model.modules() if _MARK in vars(module)}
    if made and made != plan:
        raise InputError(
            'an earlier engine has cut this model in another way; keep its "tensor_parallel" and "expert_parallel", '
            "or make the model anew and load a checkpoint"
        )
    return bool(made)


def cut_values(plan: Plan) -> dict[Tensor, Callable[[], Tensor]]:
    """Gives each parameter its part of rank 0's values. All ranks call.

    The parameters of zero.Init get theirs only when the engine asks, by the functions that this returns.
    """
    deferred = {}
    for parameter, cut in parameters_in(plan):
        parameter.grad = None
        if is_sharded(parameter) and parameter in shares:
            deferred[parameter] = _deferred_part(parameter, cut)
            continue
        whole = parameter.data.to(current_device(), copy=dist.get_rank() != 0).contiguous()
        dist.broadcast(whole, 0)
        parameter.data = cut.part_of(whole).to(parameter.device, copy=True, memory_format=torch.contiguous_format)
    return deferred


def _deferred_part(parameter: Any, cut: Cut) -> Callable[[], Tensor]:
    whole = shares.pop(parameter).copy_with(parameter)
    remove_guard(parameter)
    del parameter.ds_tensor
    parameter.data = without_values(parameter, cut.part_of(parameter.data).shape)
    return lambda: cut.part_of(hand_to_engine(whole)).contiguous()


def mark(plan: Plan) -> None:
    """Call this once the parameters are parts."""
    for parameter, cut in parameters_in(plan):
        vars(parameter)[_MARK] = cut
    for module, cuts in plan.items():
        if _MARK in vars(module):
            continue
        vars(module).update({name: getattr(module, name) // count for name, count in cuts.sizes.items()})
        vars(module)[_MARK] = cuts
        vars(module)[f"{_MARK}_shapes"] = {key: module.get_parameter(key).shape for key in cuts.parameters}
        module.register_state_dict_post_hook(_show_as_parts)
        module.register_load_state_dict_pre_hook(_take_own_parts)


def unmark(model: nn.Module) -> None:
    """Call this for a copy of a model that has been given whole parameters."""
    for module in model.modules():
        vars(module).update({name: whole_size(module, name) for name in vars(module).get(_MARK, Cuts()).sizes})
        vars(module).pop(_MARK, None)


def _parts_in(module: nn.Module) -> Iterator[tuple[str, Cut]]:
    """Leaves out the parameters that are whole for a time."""
    for key, cut in vars(module).get(_MARK, Cuts()).parameters.items():
        if module.get_parameter(key).shape == vars(module)[f"{_MARK}_shapes"][key]:
            yield key, cut


def _show_as_parts(module: nn.Module, state: dict[str, Any], prefix: str, _: object) -> None:
    for key, _cut in _parts_in(module):
        if not isinstance(state[prefix + key], nn.Parameter):
            state[prefix + key].__class__ = Part
            if dist.get_rank() != 0:
                name_storage(state[prefix + key], module.get_parameter(key))


def _take_own_parts(module: nn.Module, state: dict[str, Any], prefix: str, *_: object) -> None:
    for key, cut in _parts_in(module):
        if prefix + key in state and list(state[prefix + key].shape) == cut.whole_shape(module.get_parameter(key)):
            state[prefix + key] = cut.part_of(state[prefix + key])


def _torch_function(_: type, function: Any, __: object, args: Any = (), kwargs: Any = None) -> Any:
    if needs_memory(function):
        raise Error(
            "this entry of a state_dict is only this rank's part of a tensor, so it must not be saved; save "
            "engine.full_state_dict(), or pass that to save_pretrained as `state_dict`"
        )
    with torch._C.DisableTorchFunctionSubclass():
        result = call_on_lazy(function, args, kwargs or {})
        if type(result) in (Tensor, ShardedTensor) and args and isinstance(args[0], Part):
            result.__class__ = Part if result.shape == args[0].shape else type(result)
    return result


class Part(ShardedTensor):
    """An entry of `state_dict()` for a parameter that is cut. It can be computed with and loaded, but not saved."""

    __torch_function__: Any = classmethod(torch._disable_dynamo(_torch_function))

    def __repr__(self) -> str:  # type: ignore[override]
        return f"Part(shape={tuple(self.shape)}, dtype={self.dtype})"
