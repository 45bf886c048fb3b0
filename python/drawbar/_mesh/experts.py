"""Expert parallelism for transformers' models, which keep all of a layer's experts in tensors of three dimensions.

The model's own router chooses, and its own code computes the experts of this rank.
"""

import functools
import inspect
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from drawbar import _C
from drawbar._errors import InputError
from drawbar._mesh.cuts import Cut, Cuts, Plan, whole_size
from drawbar._mesh.exchange import Exchange

KEY = "expert_parallel.autoep_size"
_ARGUMENTS = ["self", "hidden_states", "top_k_index", "top_k_weights"]


def find_experts(model: nn.Module) -> dict[str, nn.Module]:
    """Returns the modules that hold a layer's experts, and take the router's choices."""
    stacks = (
        (name, module)
        for name, module in model.named_modules()
        if "num_experts" in vars(module) and any(p.dim() == 3 for p in module.parameters(recurse=False))
    )
    return {name: one for name, one in stacks if list(inspect.signature(type(one).forward).parameters) == _ARGUMENTS}


class ExpertCuts:
    def __init__(self, model: nn.Module, rank: int, size: int) -> None:
        """Finds the experts, and raises if they cannot be spread. It changes nothing."""
        self._experts, self._cut = find_experts(model), Cut(0, rank, size)
        self.plan: Plan = {}
        if size > 1 and not self._experts:
            raise InputError(
                f'"{KEY}" is {size}, but {type(model).__name__} has no experts that are stacked as those of '
                f"transformers 5's Mixtral are, in a module whose forward takes {', '.join(_ARGUMENTS[1:])}; use "
                "ZeRO-3, or give Drawbar's own MoE layer an `ep_size`"
            )
        for name, module in self._experts.items() if size > 1 else ():
            if (count := whole_size(module, "num_experts")) % size:
                raise InputError(f'"{KEY}" is {size}, but "{name}" has {count} experts; use a size that divides that')
            own = dict(module.named_parameters(recurse=False))
            if any(len(p) != vars(module)["num_experts"] for p in own.values()) or list(module.buffers()):
                raise InputError(f'"{KEY}" is {size}, but not all tensors of "{name}" go by expert; use ZeRO-3')
            self.plan[module] = Cuts(dict.fromkeys(own, self._cut), {"num_experts": size})
            # A child, such as a norm, may have a weight for each expert, or one that all of them share.
            for child in list(module.modules())[1:]:
                weights = child.named_parameters(recurse=False)
                if keys := [key for key, p in weights if p.shape[:1] == (vars(module)["num_experts"],)]:
                    self.plan[child] = Cuts(dict.fromkeys(keys, self._cut))
        # peft wraps the experts once for each tensor that it adapts.
        wrappers = (module for module in model.modules() if type(module).__name__ == "ParamWrapper")
        self._adapters: list[Any] = [one for one in wrappers if one.get_base_layer() in self.plan]  # type: ignore[operator]

    def has_experts(self) -> bool:
        return bool(self._experts)

    def connect(self, group: _C.ExpertGroup, tensor_axis: _C.Axis | None) -> None:
        for module in self._experts.values():
            _Forward(group, tensor_axis).run_as(module, "forward")
        for adapter in self._adapters:
            for method in "get_delta_factors", "get_delta_weight":
                _OwnExperts(method, self._cut).run_as(adapter, method)


@dataclass(eq=False)
class _Forward(Exchange):
    group: _C.ExpertGroup
    tensor_axis: _C.Axis | None

    def __call__(self, module: Any, /, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        own_forward = functools.partial(type(module).forward, module)
        inputs = [one.flatten(0, -2) for one in (hidden_states, top_k_index, top_k_weights)]
        if (axis := self.tensor_axis) is None:
            return self.group.run(inputs[0], inputs[1], inputs[2], module.num_experts, own_forward).view_as(
                hidden_states
            )
        # The ranks of a tensor group have the same tokens, so each sends only a share of them.
        lengths = axis.lengths_of_pieces(len(inputs[0]))
        tokens, experts, weights = (one.split_with_sizes(lengths)[axis.rank] for one in inputs)
        output = self.group.run(tokens, experts, weights, module.num_experts, own_forward)
        return axis.gather(output, 0, lengths).view_as(hidden_states)


@dataclass(eq=False)
class _OwnExperts(Exchange):
    """LoRA's factors are small, so every rank keeps those of all experts, and uses its own experts' share."""

    method: str
    cut: Cut

    def __call__(self, adapter: Any, /, *args: Any, **kwargs: Any) -> Any:
        result = getattr(type(adapter), self.method)(adapter, *args, **kwargs)
        # While an adapter is merged, the experts may be whole.
        if len(adapter.get_param()) == adapter.num_experts:
            return result
        if isinstance(result, Tensor):
            return self.cut.part_of(result)
        return tuple(self.cut.part_of(one) if isinstance(one, Tensor) else one for one in result)
