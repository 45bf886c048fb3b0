"""Finds the most bytes that a forward and backward take at once, by running a hollow copy of the model."""

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from drawbar import _C
from drawbar._config.resolved import ResolvedKeys
from drawbar._engine.dtypes import HALF_TYPES, InputCasts, is_packed
from drawbar._engine.quantized import scales_of
from drawbar._engine.recompute import set_recomputing
from drawbar._fused.swap import FusedLayers
from drawbar._memory.hollow import PeakCounter, hollow
from drawbar._memory.mesh import put_on_mesh
from drawbar._memory.operations import HollowOperations
from drawbar._mesh.cuts import unmark, whole_shape
from drawbar._mesh.exchange import remove_exchanges
from drawbar._mesh.mesh import Shape
from drawbar._zero.guard import plain_class


def peak_of_a_pass(model: nn.Module, config: ResolvedKeys, batch: Mapping[str, Any]) -> int:
    """A parameter's gradient counts until it is complete, when an engine takes it."""
    twin = _hollow_copy(model, config.cast_type()).train()
    is_on_cpu, recomputes = config.get("device") == "cpu", config.get("activation_checkpointing.enabled")
    source = _C.Config.parse(config.native.json(), "config")
    head_axis = put_on_mesh(twin, Shape.of(source))
    _fused = config.get("fused_layers") and FusedLayers(
        twin, source, is_on_cpu, recomputes, head_axis, HollowOperations
    )
    if recomputes:
        set_recomputing(twin)
    casts = InputCasts(twin, config, config.cast_type() or torch.float32)
    inputs = pytree.tree_map_only(Tensor, lambda one: casts.prepare(_on_cpu(one)), dict(batch))
    widened = [torch.float16, *[torch.bfloat16] * (not _C.cpu_has_fast_bf16())] if is_on_cpu else []
    autocast = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(config.get("torch_autocast.dtype"))
    # oneDNN's LSTM saves a workspace whose size only a real run tells.
    without_onednn = torch.backends.mkldnn.flags(enabled=False, allow_tf32=None)
    with without_onednn, torch.random.fork_rng(devices=[]), torch.enable_grad(), PeakCounter(widened) as counter:
        with torch.autocast("cpu", autocast, autocast is not None):
            losses = _losses_in(twin(**inputs))
        torch.autograd.backward(losses)
    return int(counter.peak)


def _losses_in(output: Any) -> list[Tensor]:
    """Without a loss, all outputs count."""
    found = [output.loss] if getattr(output, "loss", None) is not None else pytree.tree_leaves(output)
    return [one.sum() for one in found if isinstance(one, Tensor) and one.requires_grad]


def _on_cpu(tensor: Tensor) -> Tensor:
    return hollow(tensor.shape, tensor.dtype) if tensor.is_meta else tensor.detach().to("cpu", copy=True)


def _hollow_copy(model: nn.Module, cast: torch.dtype | None) -> nn.Module:
    """Its floating parameters have the dtypes that an engine would give them."""
    is_mixed = any(p.dtype in HALF_TYPES for p in model.parameters() if not is_packed(p))
    scales = [scale.values for module in model.modules() for scale in scales_of(module)]
    memo: dict[int, Any] = {id(buffer): _on_cpu(buffer) for buffer in model.buffers()}
    memo |= {id(values): hollow(values.shape, values.dtype) for values in scales}
    for p in model.parameters():
        keeps_type = cast is None or is_packed(p) or (is_mixed and p.dtype == torch.float32)
        values = hollow(whole_shape(p), p.dtype if keeps_type or cast is None else cast)
        memo[id(p)] = Tensor._make_subclass(plain_class(p), values, p.requires_grad)
        if p.requires_grad:
            memo[id(p)].register_post_accumulate_grad_hook(lambda own: setattr(own, "grad", None))
    twin = copy.deepcopy(model, memo)
    remove_exchanges(twin)
    unmark(twin)
    for p in filter(is_packed, model.parameters()):
        vars(memo[id(p)]).update(copy.deepcopy(vars(p), memo))
    return twin
