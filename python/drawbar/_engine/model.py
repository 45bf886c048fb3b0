"""Describes a torch.nn.Module to the engine, and keeps the two in step where Python has replaced a tensor."""

import functools
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor, nn

from drawbar import _C
from drawbar._config.resolved import ResolvedKeys
from drawbar._engine.dtypes import HALF_TYPES, is_packed
from drawbar._engine.quantized import move_tables, prepare_layers, scales_of
from drawbar._errors import Error, InputError
from drawbar._parallel.copies import is_cut
from drawbar._parallel.layers import EmbeddingBag1D, MoE
from drawbar._zero.guard import is_sharded
from drawbar._zero.shares import hand_to_engine, shares

# A checkpoint names a parameter that is not in the model by this and a number.
OUTSIDE_PREFIX = "<optimizer>."


def plain_name(name: str) -> str:
    """Removes what torch.compile adds to a name, so that a checkpoint fits the model with or without it."""
    return name.replace("_orig_mod.", "")


class Model:
    def __init__(self, module: nn.Module, trained: list[Tensor]) -> None:
        self.module = module
        self.names: dict[int, str] = {}
        self.outside: dict[str, Tensor] = {}  # what the optimizer trains beside the model, such as a loss's parameter
        prepare_layers(module)
        named = ((f"{prefix}.".lstrip("."), one) for prefix, own in module.named_modules() for one in scales_of(own))
        self.scales = {plain_name(prefix + scale.name): scale.values for prefix, scale in named}
        self.names.update({id(values): name for name, values in self.scales.items()})
        self._buffers = list(self._registered("_buffers"))
        self.add_parameters(trained)

    def add_parameters(self, trained: list[Tensor]) -> None:
        """Lists the parameters that the module and the optimizer have now."""
        # The tensors that the engine knows, each with the dict and the key that it is registered under.
        self._parameters = list(self._registered("_parameters"))
        self.names.update({id(p): plain_name(name) for name, p in self.module.named_parameters()})
        for tensor in trained:
            if id(tensor) not in self.names:
                self.names[id(tensor)] = f"{OUTSIDE_PREFIX}{len(self.outside)}"
                self.outside[self.names[id(tensor)]] = tensor

    def _registered(self, kind: str) -> Iterator[tuple[str, dict[str, Tensor | None], str, Tensor]]:
        for prefix, module in self.module.named_modules(remove_duplicate=False):
            registry = getattr(module, kind)
            for key, tensor in registry.items():
                if tensor is not None and key not in module._non_persistent_buffers_set:
                    yield plain_name(f"{prefix}.{key}" if prefix else key), registry, key, tensor

    def describe(self, trained: list[Tensor], layout: _C.ModelParallel) -> _C.NamedTensors:
        described = _C.NamedTensors()
        parameters = [(name, tensor) for name, _, _, tensor in self._parameters]
        described.parameters = [*parameters, *self.outside.items(), *self.scales.items()]
        described.buffers = [(name, tensor) for name, _, _, tensor in self._buffers]
        wanted = {id(p) for p in trained}
        described.frozen = [p for p in self.module.parameters() if id(p) not in wanted]
        described.scales = scales = list(self.scales.values())
        described.packed = [p for p in self.module.parameters() if is_packed(p) and not p.requires_grad] + scales
        for module in self.module.modules():
            if isinstance(module, MoE | EmbeddingBag1D):
                module._describe(described)
            # A parametrized weight is computed, and so is no table.
            elif isinstance(module, nn.Embedding | nn.EmbeddingBag) and "weight" in module._parameters:
                if module.max_norm is not None and _C.world_size() > 1:
                    raise InputError("an embedding has max_norm, by which each rank would change other rows; remove it")
                described.add_table(module.weight, module.sparse)
        for parameter in self.module.parameters():
            if is_sharded(parameter) and parameter in shares:
                described.defer(parameter, functools.partial(hand_to_engine, parameter))
            else:
                shares.pop(parameter, None)
        for tensor in filter(is_cut, {id(tensor): tensor for tensor in self.tensors().values()}.values()):
            shape, offsets, cut = list(tensor.shape), [0] * tensor.dim(), getattr(tensor, "partition_dim", 0)
            shape[cut], offsets[cut] = shape[cut] * layout.size(), shape[cut] * layout.rank()
            described.add_part(tensor, shape, offsets)
        return described

    def has_experts(self) -> bool:
        return any(isinstance(module, MoE) for module in self.module.modules())

    def sparse_tables(self) -> set[Tensor]:
        tables = (module for module in self.module.modules() if isinstance(module, nn.Embedding | nn.EmbeddingBag))
        return {table.weight for table in tables if table.sparse and "weight" in table._parameters}

    def copy_out_of_files(self, in_units: Iterable[Tensor]) -> None:
        """`from_pretrained` maps a file, and one tensor that stays there keeps the sharded ones' pages resident."""
        own = [one for one in self.tensors().values() if one.is_cpu and not is_sharded(one) and not one.is_sparse]
        mapped = {id(one): one for one in own if not one.untyped_storage().resizable()}
        leaving = sum(mapped.pop(id(one)).nbytes for one in in_units if id(one) in mapped)
        if sum(one.nbytes for one in mapped.values()) < leaving:
            for tensor in mapped.values():
                tensor.data = tensor.data.clone()

    def fit_buffers(self, engine: _C.Engine, config: ResolvedKeys) -> None:
        """Moves and casts the buffers that are not persistent, which the C++ engine does not know."""
        device, dtype = engine.device(), engine.compute_type() if config.get("data_types.buffer_dtype") else None
        move_tables(self.module, device)
        # A precision plugin may have a 16-bit model compute in fp32, which its buffers must then follow.
        computes_in_fp32 = config.cast_type() is not None and engine.compute_type() == torch.float32
        for module in self.module.modules():
            for key, buffer in module._buffers.items():
                if buffer is not None and key in module._non_persistent_buffers_set:
                    buffer = module._buffers[key] = buffer.to(device, dtype if buffer.is_floating_point() else None)
                if buffer is not None and computes_in_fp32 and buffer.dtype in HALF_TYPES:
                    buffer.data = buffer.float()

    def refuse_new_parameters(self, allows_added: bool = False) -> None:
        present = dict(self.module.named_parameters()) | self.outside | self.scales
        new = (name for name, p in present.items() if id(p) not in self.names and not allows_added)
        gone = (self.names[known] for known in self.names.keys() - map(id, present.values()))
        if name := next(new, None) or next(gone, None):
            raise Error(
                f'the parameter "{name}" has been added, replaced or removed; do that before initialize, or give an '
                "added one to the optimizer's add_param_group"
            )

    def tensors(self) -> dict[str, Tensor]:
        """Returns the parameters, buffers and scales that the engine knows, by name."""
        return {name: tensor for name, _, _, tensor in self._parameters + self._buffers} | self.scales

    def is_frozen(self, value: Any) -> bool:
        """True for a frozen parameter, and for the scales of a quantized one."""
        is_parameter = isinstance(value, nn.Parameter) or self.names.get(id(value)) in self.scales
        return is_parameter and not value.requires_grad

    def new_buffers(self) -> dict[str, Tensor]:
        """Returns the buffers that the model has gained since initialize, such as one that was None at first."""
        known = self.tensors()
        return {name: tensor for name, _, _, tensor in self._registered("_buffers") if name not in known}

    def set_new_buffers(self, buffers: dict[str, Tensor], device: torch.device) -> None:
        modules = self._modules()
        for name, tensor in buffers.items():
            owner, _, key = name.rpartition(".")
            modules[owner].register_buffer(key, tensor.to(device))

    def follow_new_buffers(self) -> None:
        """After `self.count = self.count + 1`, the module has another tensor than the engine."""
        for _, registry, key, tensor in self._buffers:
            if (current := registry.get(key)) is not None and current is not tensor:
                tensor.data = current.detach()
                registry[key] = tensor

    def extra_state(self) -> dict[str, Any]:
        return {
            name: module.get_extra_state()
            for name, module in self._modules().items()
            if type(module).get_extra_state is not nn.Module.get_extra_state
        }

    def set_extra_state(self, states: dict[str, Any]) -> None:
        for name, module in self._modules().items():
            if name in states and type(module).set_extra_state is not nn.Module.set_extra_state:
                module.set_extra_state(states[name])

    def _modules(self) -> dict[str, nn.Module]:
        named = self.module.named_modules(remove_duplicate=False)
        return {plain_name(f"{name}.").removesuffix("."): module for name, module in named}
