"""Chooses a model's units: the modules whose parameters ZeRO-3 gathers together."""

import contextlib
import types
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from drawbar._engine.quantized import scales_of

LEAF_MARK = "_is_drawbar_leaf"
# From this many elements on, an embedding or a head is worth a unit of its own.
LARGE_TABLE = 1 << 24


def has_forward(module: nn.Module) -> bool:
    """True if the module has a forward of its own in Python, which can be wrapped."""
    is_opaque = isinstance(module, torch.jit.ScriptModule) or "_orig_mod" in module._modules
    return not is_opaque and type(module).forward is not nn.Module.forward


def instance_forward(module: nn.Module) -> Callable[..., Any] | None:
    """Returns the forward that stands before the class's, if any, as a function that takes the module first.

    So a deep copy of the module runs it on itself, and does not keep the original alive.
    """
    own = vars(module).get("forward")
    if isinstance(own, types.MethodType) and own.__self__ is module:
        return own.__func__
    return None if own is None else lambda _, /, *args, **kwargs: own(*args, **kwargs)


def choose_units(model: nn.Module) -> dict[nn.Module, list[Tensor]]:
    """Returns each unit's parameters and scales, except those that are also registered outside all units."""
    units = list(dict.fromkeys(_units_within(model, _size_of(model), is_repeated=False)))
    units += _large_tables(model, set(units))
    outside = {id(p) for module in _modules_outside(model, set(units)) for p in _weights_of(module)}
    within = {unit: {id(p): p for module in unit.modules() for p in _weights_of(module)} for unit in units}
    return {unit: [p for key, p in own.items() if key not in outside] for unit, own in within.items()}


def _weights_of(module: nn.Module) -> list[Tensor]:
    return [*module.parameters(recurse=False), *(scale.values for scale in scales_of(module) if scale.is_large)]


def _large_tables(model: nn.Module, units: set[nn.Module]) -> list[nn.Module]:
    """Returns the input and output layers, unless they are tied: then both ends of a pass need them."""
    ends = []
    for getter in "get_input_embeddings", "get_output_embeddings":
        with contextlib.suppress(AttributeError, NotImplementedError):
            ends.append(getattr(model, getter)())
    uses = Counter(id(p) for _, p in model.named_parameters(remove_duplicate=False))
    return [
        module
        for module in dict.fromkeys(_modules_outside(model, units))
        if module in ends and type(module) in (nn.Embedding, nn.Linear) and _size_of(module) >= LARGE_TABLE
        if all(uses[id(p)] == 1 for p in module.parameters())
    ]


def _size_of(module: nn.Module) -> int:
    return sum(p.numel() for p in module.parameters())


def _units_within(module: nn.Module, model_size: int, is_repeated: bool) -> Iterator[nn.Module]:
    if has_forward(module) and getattr(module, LEAF_MARK, False):
        yield module
        return
    holds_list = isinstance(module, nn.ModuleList | nn.Sequential)
    # A module that torch.compile has wrapped counts as if it had its wrapper's place.
    passes_on = is_repeated and "_orig_mod" in module._modules
    inner = [
        unit
        for name, child in module.named_children()
        # Ranks may each run other experts.
        if "expert" not in name and not isinstance(child, torch.jit.ScriptModule)
        for unit in _units_within(child, model_size, holds_list or passes_on)
    ]
    # A backbone in a Sequential is no repeated block.
    is_backbone = bool(inner) and 2 * _size_of(module) > model_size
    yield from [module] if is_repeated and has_forward(module) and not is_backbone else inner


def _modules_outside(module: nn.Module, units: set[nn.Module]) -> Iterator[nn.Module]:
    if module not in units:
        yield module
        for child in module.children():
            yield from _modules_outside(child, units)
