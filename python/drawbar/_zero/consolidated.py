"""Lets each rank go its own way in saving a model, once rank 0 has been given the whole state_dict.

Clients then save on rank 0 alone, and some take `state_dict()` again for that, as sentence-transformers does. On the
other ranks, transformers takes it too, but only asks which tensors share their memory. No other rank would come to
gather a weight for either.
"""

from collections.abc import Collection, Mapping
from typing import Any

from torch import Tensor, nn

from drawbar import _C
from drawbar._zero.guard import is_sharded
from drawbar._zero.lazy import ShardedTensor, name_storage

# Trained weights count as an adapter up to this share of the sharded ones.
_ADAPTER_SHARE = 0.1


class Wholes(dict[int, Tensor]):
    """The whole tensors that this rank has for saving, by the id of their parameter."""

    def __init__(self, tensors: Mapping[str, Tensor], engine: _C.Engine) -> None:
        self._sharded = {name: tensor for name, tensor in tensors.items() if is_sharded(tensor)}
        is_trained = {id(p) for group in engine.group_parameters() for p in group}
        trained = [tensor for tensor in self._sharded.values() if id(tensor) in is_trained]
        is_small = sum(map(Tensor.numel, trained)) <= _ADAPTER_SHARE * sum(map(Tensor.numel, self._sharded.values()))
        self._adapter = set(map(id, trained)) if is_small else set()

    def add_if_adapter(self, parameter: Tensor, values: Tensor) -> None:
        """Since peft writes on all ranks, all keep an adapter."""
        if id(parameter) in self._adapter:
            self[id(parameter)] = values.to("cpu", parameter.dtype)

    def add_state(self, state: Mapping[str, Any]) -> None:
        self.update({id(tensor): state[name] for name, tensor in self._sharded.items() if name in state})


class Consolidated:
    def __init__(self, units: Collection[nn.Module], wholes: Mapping[int, Tensor]) -> None:
        self._wholes = wholes
        # A step or a load gives each weight a new version.
        self._versions = {id(p): p._version for unit in units for p in unit.parameters()}
        self._hooks = [unit.register_state_dict_post_hook(_Hook(self)) for unit in units]

    def end(self) -> None:
        """Call this before the weights can change."""
        for hook in self._hooks:
            hook.remove()

    def fill_in(self, module: nn.Module, state: dict[str, Any], prefix: str) -> None:
        for name, parameter in module.named_parameters(remove_duplicate=False):
            entry = state.get(prefix + name)
            if not isinstance(entry, ShardedTensor) or self._versions.get(id(parameter)) != parameter._version:
                continue
            if id(parameter) in self._wholes:
                state[prefix + name] = self._wholes[id(parameter)]
            elif _C.rank() != 0:
                name_storage(entry, parameter)


class _Hook:
    """A copy of the module gets one that does nothing."""

    def __init__(self, consolidated: Consolidated | None = None) -> None:
        self._consolidated = consolidated

    def __call__(self, module: nn.Module, state: dict[str, Any], prefix: str, _: object) -> None:
        if self._consolidated:
            self._consolidated.fill_in(module, state, prefix)

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _Hook, ()
