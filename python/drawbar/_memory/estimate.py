"""Estimates a rank's memory before training. The engine knows its own share, and this adds the model's activations."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from drawbar import _C
from drawbar._config.resolved import ResolvedKeys
from drawbar._config.source import ConfigSource, read_config
from drawbar._engine.dtypes import is_packed
from drawbar._engine.quantized import scales_of
from drawbar._errors import InputError
from drawbar._memory.activations import peak_of_a_pass
from drawbar._memory.machine import resident_bytes, show_bytes
from drawbar._mesh.cuts import parameters_in, whole_shape
from drawbar._mesh.mesh import Mesh, Shape
from drawbar._parallel.layers import MoE
from drawbar._zero.guard import is_sharded
from drawbar._zero.units import choose_units

# A first step loads kernels and allocates their scratch space, and the allocator keeps some pages that are not in use.
FIRST_STEP_BYTES = 100 << 20
# On a GPU, CUDA's context, its libraries and NCCL take about this much.
GPU_CONTEXT_BYTES = 3 << 29
# Only ZeRO's keys with these endings bear on an estimate. The others would give notes about settings that are tried.
_SIZING_KEYS = "stage", "offload_optimizer", "cpu_offload", "planned_tokens", "partition_size", "shard_size"
_STAGE_3_KEYS = "offload_param", "param_persistence_threshold", "prefetch_bucket_size"


@dataclass(frozen=True)
class MemoryEstimate:
    """The bytes of one rank: in the host's memory, or on its GPU if the config's device is "cuda"."""

    weights: int
    gradients: int
    optimizer: int
    activations: int
    process: int  # Python and its libraries, or CUDA's
    disk: int  # what is offloaded, under "nvme_path" or from a GPU to the host; no part of the total

    @property
    def total(self) -> int:
        return self.weights + self.gradients + self.optimizer + self.activations + self.process

    def __str__(self) -> str:
        parts = {
            name: getattr(self, name)
            for name in ("weights", "gradients", "optimizer", "activations", "process", "total")
        }
        parts |= {"offloaded": self.disk} if self.disk else {}
        return "\n".join(f"{name:<12}{show_bytes(size):>10}" for name, size in parts.items())


def estimate_memory(
    model: nn.Module, config: ConfigSource, ranks: int = 1, batch: Mapping[str, Any] | None = None
) -> MemoryEstimate:
    """The model may be on the meta device. `batch` has its keyword arguments for one micro-batch."""
    if not isinstance(batch, Mapping | None):
        raise InputError('`batch` must be a dict of the forward\'s arguments by name, such as {"input_ids": tokens}')
    resolved = resolve_for_estimate(config, ranks)
    process = process_bytes(model, resolved)
    return estimate_with(
        model, resolved, ranks, peak_of_a_pass(model, resolved, batch) if batch is not None else 0, process
    )


def resolve_for_estimate(config: ConfigSource, ranks: int) -> ResolvedKeys:
    """Any optimizer that is no plugin counts as AdamW."""
    if ranks < 1:
        raise InputError(f"estimate_memory needs at least 1 rank, but got {ranks}")
    # A key that is "auto" gets its default, and without it there is no note about that.
    given = json.loads(
        read_config(config).json(""), object_pairs_hook=lambda pairs: {k: v for k, v in pairs if v != "auto"}
    )
    given["device"] = "cuda" if given.get("device") == "cuda" else "cpu"
    given.pop("scheduler", None)
    if isinstance(zero := given.get("zero_optimization"), dict):
        wanted = _SIZING_KEYS + (_STAGE_3_KEYS if zero.get("stage") == 3 else ())
        given["zero_optimization"] = {key: value for key, value in zero.items() if key.endswith(wanted)}
    if not given.keys() & {"train_batch_size", "train_micro_batch_size_per_gpu"}:
        given["train_micro_batch_size_per_gpu"] = 1
    resolved = _C.ResolvedConfig(read_config(given), ranks, False, False) if "optimizer" in given else None
    if resolved is None or not resolved.has_optimizer_plugin():
        resolved = _C.ResolvedConfig(read_config(given | {"optimizer": {"type": "AdamW"}}), ranks, False, False)
    return ResolvedKeys(resolved)


def process_bytes(model: nn.Module, config: ResolvedKeys) -> int:
    if config.get("device") == "cuda":
        return GPU_CONTEXT_BYTES
    weights = sum(p.nbytes for p in model.parameters() if p.is_cpu and not is_sharded(p))
    return max(resident_bytes() - weights, 0) + FIRST_STEP_BYTES


def estimate_with(
    model: nn.Module, config: ResolvedKeys, ranks: int, peak_of_pass: int, process: int
) -> MemoryEstimate:
    unit_of = {p: number for number, parameters in enumerate(choose_units(model).values()) for p in parameters}
    replicas: dict[torch.Tensor, int] = {
        p: max(ranks // layer._ep_size(), 1)
        for layer in model.modules()
        if isinstance(layer, MoE)
        for p in layer.get_submodule("experts").parameters()
    }
    mesh = Mesh(model, Shape.of(_C.Config.parse(config.native.json(), "config")), _C.rank())
    replicas |= {p: ranks // cut.count for p, cut in parameters_in(mesh.plan)}
    shapes = {p: cut.part_of(torch.empty(whole_shape(p), device="meta")).shape for p, cut in parameters_in(mesh.plan)}
    tensors = [(name, p, is_packed(p)) for name, p in model.named_parameters()]
    tensors += [(scale.name, scale.values, True) for module in model.modules() for scale in scales_of(module)]  # type: ignore[misc]
    described = [
        (
            name,
            torch.empty(shapes.get(p, p.shape), dtype=p.dtype, device="meta"),
            unit_of.get(p),
            not p.requires_grad,
            replicas.get(p),
            packed,
        )
        for name, p, packed in tensors
    ]
    weights, gradients, optimizer, disk, in_backward = _C.estimate_memory(config.native, described)
    # The engine's estimate has the largest gradient that backward computes, and so has the pass.
    return MemoryEstimate(weights, gradients, optimizer, max(peak_of_pass - in_backward, 0), process, disk)
