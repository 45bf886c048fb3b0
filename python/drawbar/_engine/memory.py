"""Estimates a rank's memory before training. The engine knows its own share, and this adds the model's activations."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses import FakeTensorMode
from torch.utils import _pytree as pytree

from drawbar import _C
from drawbar._config.source import ConfigSource, read_config
from drawbar._engine.dtypes import is_packed
from drawbar._errors import InputError
from drawbar._parallel.layers import MoE
from drawbar._zero.guard import is_sharded
from drawbar._zero.units import choose_units

# A first step loads kernels and allocates their scratch space, which takes about this much.
FIRST_STEP_BYTES = 100 << 20


@dataclass(frozen=True)
class MemoryEstimate:
    """The bytes of one rank on a CPU."""

    weights: int
    gradients: int
    optimizer: int
    activations: int
    process: int  # Python and its libraries
    disk: int  # under "nvme_path", and no part of the total

    @property
    def total(self) -> int:
        return self.weights + self.gradients + self.optimizer + self.activations + self.process


def estimate_memory(
    model: nn.Module, config: ConfigSource, ranks: int = 1, batch: Mapping[str, Any] | None = None
) -> MemoryEstimate:
    """The model may be on the meta device. `batch` has its keyword arguments for one micro-batch."""
    if ranks < 1:
        raise InputError(f"estimate_memory needs at least 1 rank, but got {ranks}")
    given = read_config(config)
    if not given.has("optimizer.type"):
        given.set("optimizer.type", "AdamW")
    resolved = _C.ResolvedConfig(given, ranks, False, False)
    units = choose_units(model)
    unit_of = {p: number for number, parameters in enumerate(units.values()) for p in parameters}
    shapes = {p: torch.empty(p.shape, dtype=p.dtype, device="meta") for p in model.parameters()}
    replicas = {
        p: max(ranks // layer._ep_size(), 1)
        for layer in model.modules()
        if isinstance(layer, MoE)
        for p in layer.get_submodule("experts").parameters()
    }
    described = [
        (name, shapes[p], unit_of.get(p), not p.requires_grad, replicas.get(p), is_packed(p))
        for name, p in model.named_parameters()
    ]
    weights, gradients, optimizer, disk = _C.estimate_memory(resolved, described)

    compute_type = torch.float32 if resolved.compute_bytes() == 4 else torch.bfloat16
    activations = _activation_bytes(model, shapes, batch, compute_type) if batch is not None else 0
    resident = int(re.findall(r"VmRSS:\s*(\d+)", Path("/proc/self/status").read_text())[0]) << 10
    process = (
        max(resident - sum(p.nbytes for p in model.parameters() if p.is_cpu and not is_sharded(p)), 0)
        + FIRST_STEP_BYTES
    )
    return MemoryEstimate(weights, gradients, optimizer, activations, process, disk)


def _activation_bytes(
    model: nn.Module, shapes: Mapping[nn.Parameter, Tensor], batch: Mapping[str, Any], dtype: torch.dtype
) -> int:
    """Counts what autograd saves in a forward on fake tensors, and two gradients of the largest such tensor."""

    def fake(like: Tensor, requires_grad: bool = False) -> Tensor:
        own_type = dtype if like.is_floating_point() else like.dtype
        return torch.empty(like.shape, dtype=own_type, device="cpu", requires_grad=requires_grad)

    kept: set[torch.UntypedStorage] = set()

    def keep(tensor: Tensor) -> None:
        kept.add(tensor.untyped_storage())

    with FakeTensorMode(allow_non_fake_inputs=True), torch.enable_grad():
        state = {name: fake(shapes[p], p.requires_grad) for name, p in model.named_parameters()}
        state |= {name: fake(buffer) for name, buffer in model.named_buffers()}
        with torch.autograd.graph.saved_tensors_hooks(keep, lambda _: torch.empty(0)):
            torch.func.functional_call(model, state, (), pytree.tree_map_only(Tensor, fake, dict(batch)))
    sizes = [storage.nbytes() for storage in kept - {tensor.untyped_storage() for tensor in state.values()}]
    return sum(sizes) + 2 * max(sizes, default=0)
