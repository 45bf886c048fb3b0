"""Lets the engine shard and save the weights of bitsandbytes, whose scales are neither parameters nor buffers."""

import functools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn


class Scale(NamedTuple):
    name: str  # within its module, as in a state_dict
    values: Tensor
    is_large: bool  # the others are so small that they stay whole, and `state_dict()` reads them on any one rank


def scales_of(module: nn.Module) -> Iterator[Scale]:
    """Yields the tensors that give this module's own quantized weights their values."""
    for key, weight in module._parameters.items():
        state = getattr(weight, "quant_state", None)
        if isinstance(getattr(state, "absmax", None), Tensor):
            yield Scale(f"{key}.absmax", state.absmax, True)  # type: ignore[union-attr]
        if getattr(state, "nested", False):
            yield Scale(f"{key}.nested_absmax", state.state2.absmax, False)  # type: ignore[union-attr]
            yield Scale(f"{key}.nested_offset", state.offset, False)  # type: ignore[union-attr]
        if weight is not None and _is_8_bit(weight):
            # The first forward moves the scales from the weight to the layer.
            own = vars(weight)["SCB"]
            yield Scale("SCB", module.state.SCB if own is None else own, True)  # type: ignore[union-attr,arg-type]


def prepare_layers(model: nn.Module) -> None:
    """Keeps the layers from holding their weights' memory, and from repacking it, since the engine manages that."""
    for layer in model.modules():
        weight: Any = layer._parameters.get("weight")
        _drop_views(getattr(weight, "quant_state", None))
        # On some CPUs, a first forward for evaluation gives the weight another layout, which has no backward.
        if vars(layer).get("support_avx512bf16_for_cpu"):
            vars(layer)["support_avx512bf16_for_cpu"] = False
            layer.state_dict()  # which restores the usual layout
        if (state := vars(layer).get("state")) is not None and _is_8_bit(weight):
            state.SCB = state.SCB if weight.SCB is None else weight.SCB
            weight.CB = state.CB = None
            plain: type = type(state)
            state.__class__ = _following_class(plain)
            state.followed_weight = weight


def move_tables(model: nn.Module, device: torch.device) -> None:
    """The engine has moved the scales, but does not know the constant tables of values."""
    for weight in model.parameters():
        if hasattr(state := getattr(weight, "quant_state", None), "absmax"):
            state.to(device)  # type: ignore[union-attr]


def _drop_views(state: Any) -> None:
    """transformers loads these as views of a mapped file, all of whose pages they would keep resident."""
    if isinstance(getattr(state, "absmax", None), Tensor):
        state.absmax = state.absmax.data if state.absmax._is_view() else state.absmax
        state.code = state.code.clone()
        _drop_views(getattr(state, "state2", None))


def _is_8_bit(weight: Any) -> bool:
    return weight is not None and "SCB" in vars(weight) and weight.dtype == torch.int8


@functools.cache
def _following_class(plain: type) -> type:
    """An 8-bit layer's state has its own tensor over the weight's memory, as `CB`. This one asks the weight."""

    def stop_following(state: Any, values: Tensor | None) -> None:
        state.__class__ = plain
        del state.followed_weight
        state.CB = values

    def reduce(state: Any, _: int) -> tuple[Any, ...]:
        return _restored, (plain,), vars(state)

    members = {"CB": property(lambda state: state.followed_weight.data, stop_following), "__reduce_ex__": reduce}
    return type(plain.__name__, (plain,), members)


def _restored(plain: type) -> Any:
    return object.__new__(_following_class(plain))
