"""The dtypes of a model's parameters and inputs. The C++ engine casts the parameters; this adds what it cannot see."""

import fnmatch
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase
from torch.nn.modules.conv import _ConvNd
from torch.utils import _pytree as pytree

from drawbar._config.resolved import ResolvedKeys

HALF_TYPES = (torch.bfloat16, torch.float16)

# These layers fail on an input whose dtype is not that of their weights.
_NORMS = (nn.LayerNorm, nn.GroupNorm, _NormBase)
_STRICT_LAYERS = (nn.Linear, nn.Bilinear, _ConvNd, nn.MultiheadAttention, nn.RNNBase, nn.PReLU, *_NORMS)


def is_packed(parameter: Tensor) -> bool:
    """True for a quantized weight, whose bytes mean something else than its dtype says."""
    return hasattr(parameter, "quant_state") or parameter.element_size() == 1 or not parameter.is_floating_point()


def kept_in_fp32(model: nn.Module, config: ResolvedKeys | None, dtype: torch.dtype | None) -> set[Tensor]:
    """Returns the tensors of "data_types.keep_in_fp32_modules", or else those that the model's own lists name."""
    if dtype not in HALF_TYPES:
        return set()
    patterns = config.get("data_types.keep_in_fp32_modules") if config else None
    if patterns is not None:
        return _matching(model, patterns)
    # transformers' first list guards against fp16's small range, and its second against rounding.
    lists = ["_keep_in_fp32_modules"] * (dtype == torch.float16) + ["_keep_in_fp32_modules_strict"]
    return {
        tensor
        for module in model.modules()
        for name in lists
        for tensor in _matching(module, list(getattr(module, name, None) or ()))
    }


def apply_kept_modules(model: nn.Module, config: ResolvedKeys) -> None:
    """Makes the model a mixed one, since the engine leaves fp32 parameters alone only beside 16-bit ones."""
    dtype = config.cast_type()
    kept = kept_in_fp32(model, config, dtype)
    others = [p for p in model.parameters() if not is_packed(p) and p not in kept]
    keeps_parameters = any(isinstance(tensor, nn.Parameter) for tensor in kept)
    if keeps_parameters and not any(p.dtype in HALF_TYPES for p in others):
        for parameter in others:
            parameter.data = parameter.data.to(dtype)
    for tensor in kept:
        tensor.data = tensor.data.float()


class InputCasts:
    """Lets a 16-bit model take inputs of other dtypes, and lets fp32 layers stand among its own.

    An input is cast by the layer that needs it, so that targets and time steps keep their exact values.
    """

    def __init__(self, model: nn.Module, config: ResolvedKeys, compute_type: torch.dtype) -> None:
        self._model = model
        self._types = {p.dtype for p in model.parameters() if not is_packed(p)}
        self._are_hooks_due = not self._types.isdisjoint(HALF_TYPES)
        # A precision plugin may have a 16-bit model compute in fp32, while the script casts its inputs to 16 bits.
        is_widened = config.cast_type() is not None and compute_type == torch.float32
        has_auto_cast = config.get("fp16.enabled") and config.get("fp16.auto_cast")
        self._type_for_all = compute_type if is_widened or has_auto_cast else None
        if len(self._types) > 1 and config.cast_type():
            self._add_hooks()

    def prepare(self, value: Tensor) -> Tensor:
        if not value.is_floating_point():
            return value
        if self._type_for_all:
            return value.to(self._type_for_all)
        if self._types != {value.dtype}:
            self._add_hooks()
        return value

    def _add_hooks(self) -> None:
        for module in self._model.modules() if self._are_hooks_due else ():
            # transformers' Conv1D is a linear layer with a transposed weight.
            is_strict = isinstance(module, _STRICT_LAYERS) or type(module).__name__ == "Conv1D"
            if is_strict and _cast_inputs not in module._forward_pre_hooks.values():
                module.register_forward_pre_hook(_cast_inputs, with_kwargs=True)
        self._are_hooks_due = False


def _cast_inputs(layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    weight = next((p for p in layer._parameters.values() if p is not None), None)
    if weight is None or is_packed(weight) or torch.is_autocast_enabled(weight.device.type):
        return None
    # These fp32 norms take a 16-bit input as it is, and what follows expects that dtype back.
    if isinstance(layer, _NORMS if weight.is_cpu else _NormBase) and weight.dtype == torch.float32:
        return None
    if len(args) == 1 and not kwargs and getattr(args[0], "dtype", None) == weight.dtype:
        return None
    return pytree.tree_map_only(Tensor, lambda x: x.to(weight.dtype) if x.is_floating_point() else x, (args, kwargs))


def _matching(module: nn.Module, patterns: list[str]) -> set[Tensor]:
    """A pattern may match anywhere in a name, as in transformers."""
    named = (*module.named_parameters(), *module.named_buffers()) if patterns else ()
    return {
        tensor
        for name, tensor in named
        if any(fnmatch.fnmatchcase(name, f"*{pattern}*") for pattern in patterns) and not is_packed(tensor)
    }
