"""The fused forms of single layers, and the forward that tries them before the layer's own."""

import contextlib
import functools
import sys
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F  # torch.jit.script looks up the globals of a swapped forward here
from torch import Tensor, nn

from drawbar import _C
from drawbar._config.source import to_json
from drawbar._fused.families import Plugin, entry_of
from drawbar._fused.known import PATCHED, is_original, is_torch_transforming, is_unpatched
from drawbar._fused.loss import labelled_head
from drawbar._fused.site import (
    Form,
    Site,
    attempt,
    hooks_of,
    is_checkpointing,
    is_own_method,
    saving_hooks,
    set_method,
    sites,
    special_among,
)
from drawbar._fused.tiled import on_pieces

# From this many elements in its hidden layer on, an MLP may run in pieces of a quarter of that.
LONG_MLP = 1 << 24

_SILU_CLASSES = {("torch.nn.modules.activation", "SiLU"), ("transformers.activations", "SiLUActivation")}


def _linear(site: Site, layer: Any, input: Tensor) -> Any:
    if not is_unpatched(F.__name__, "linear"):
        return PATCHED
    if site.rows and (logits := site.rows.attempt(labelled_head, layer, input)) is not None:
        return logits
    weight, bias = layer.weight, layer.bias
    # torch's own saves its inputs before it multiplies, so a checkpoint's recomputation stops short of that.
    linear = F.linear if site.ends_block and is_checkpointing() else site.operations().linear
    return site.obstacle(input, weight, bias) or linear(input, weight, bias)


def _linear_4bit(site: Site, layer: Any, x: Tensor) -> Tensor | str:
    bits, weight, bias = sys.modules["bitsandbytes"], layer.weight, layer.bias
    if not is_original(bits.matmul_4bit, "bitsandbytes.autograd._functions", "matmul_4bit"):
        return PATCHED
    state = getattr(weight, "quant_state", None)
    if (
        state is None
        or tuple(state.shape[1:]) != x.shape[-1:]
        or x.shape[-1] % 2
        or weight.nbytes * 2 != state.shape.numel()
    ):
        return "a weight that is not packed in whole rows"
    nested = (state.state2.code, state.state2.absmax, state.offset, state.state2.blocksize) if state.nested else None
    if any(part.dtype != torch.float32 for part in (state.code, *(nested[:3] if nested else [state.absmax]))):
        return "scales that are not in fp32"
    if not layer.compute_type_is_set:
        layer.set_compute_type(x)
        layer.compute_type_is_set = True
    own = x.to(layer.compute_dtype or x.dtype)
    if obstacle := special_among(state.absmax) or site.obstacle(
        own, bias := None if bias is None else bias.to(own.dtype)
    ):
        return obstacle
    packed = weight.data.view(-1).view(torch.uint8).view(state.shape[0], -1)
    if _C.is_lazy(packed):
        return "a sharded weight outside the model's forward"
    return (
        site.operations().linear_4bit(own, bias, packed, state.code, state.absmax, state.blocksize, nested).to(x.dtype)
    )


def _conv1d(site: Site, layer: Any, x: Tensor) -> Tensor | str:
    return site.obstacle(x, layer.weight, layer.bias) or site.operations().project(x, layer.weight, layer.bias)


def _layer_norm(site: Site, layer: Any, input: Tensor) -> Tensor | str:
    if not is_unpatched(F.__name__, "layer_norm"):
        return PATCHED
    weight, bias = layer.weight, layer.bias
    if weight is None or len(layer.normalized_shape) != 1:
        return "no weight of one dimension"
    return site.obstacle(input, weight, bias) or site.operations(layer.eps).layer_norm(input, weight, bias)


def _gelu_tanh(site: Site, layer: Any, input: Tensor) -> Tensor | str:
    return site.obstacle(input) or site.operations().gelu_tanh(input)


def _rms_norm(site: Site, layer: Any, hidden_states: Tensor) -> Tensor | str:
    weight, eps = layer.weight, layer.variance_epsilon
    return site.obstacle(hidden_states, weight) or site.operations(eps).rms_norm(hidden_states, weight)


def _zero_centered_rms_norm(site: Site, layer: Any, x: Tensor) -> Tensor | str:
    if obstacle := site.obstacle(x, layer.weight):
        return obstacle
    # In bf16, adding 1 would round most of the weight away.
    return site.operations(layer.eps).rms_norm(x.float(), 1 + layer.weight.float()).to(x.dtype)


def _swiglu(site: Site, layer: Any, x: Tensor) -> Any:
    activation = layer.act_fn
    if (type(activation).__module__, type(activation).__name__) not in _SILU_CLASSES:
        return "another activation than SiLU"
    if is_patched(activation) or not is_unpatched(F.__name__, "silu"):
        return PATCHED
    if obstacle := site.obstacle(x):
        return obstacle
    if (count := _count_of_pieces(layer, x)) == 1:
        return _whole_swiglu(site, layer, x)
    return torch.cat(on_pieces(functools.partial(_whole_swiglu, site, layer), [x], count, -2), -2)


def _count_of_pieces(layer: Any, x: Tensor) -> int:
    """Pieces cost a further forward, so they are for a long sequence in a model that recomputes its blocks anyway."""
    elements = x.shape[:-1].numel() * getattr(layer.gate_proj, "out_features", 0)
    is_recomputing = is_checkpointing() or torch._C._current_graph_task_id() != -1
    if x.dim() < 2 or elements < LONG_MLP or (torch.is_grad_enabled() and not is_recomputing):
        return 1
    # A hook would see the pieces, dropout would draw other masks, and an unknown layer may mix tokens.
    for part in list(layer.modules())[1:]:
        if hooks_of(part) or entry_of(type(part)) is None or (part.training and getattr(part, "p", 0) > 0):
            return 1
    return 4 * elements // LONG_MLP


def _whole_swiglu(site: Site, layer: Any, x: Tensor) -> Any:
    gate, up = layer.gate_proj(x), layer.up_proj(x)
    if site.obstacle(gate, up):
        return layer.down_proj(layer.act_fn(gate) * up)
    compute = functools.partial(site.operations().swiglu, gate, up)
    product = compute()
    if (down := sites.get(id(layer.down_proj))) is not None:
        down.ends_block = True
    with _recomputed(product, compute):
        return layer.down_proj(product)


def _recomputed(tensor: Tensor, compute: Callable[[], Tensor]) -> contextlib.AbstractContextManager[None]:
    """Within this, backward computes the tensor again where it would have saved it."""
    are_hooks_allowed = torch._C._autograd._saved_tensors_hooks_is_enabled()  # type: ignore[attr-defined]
    if saving_hooks() or not tensor.requires_grad or not are_hooks_allowed:
        return contextlib.nullcontext()
    own = id(tensor), tensor._version
    return torch.autograd.graph.saved_tensors_hooks(
        lambda saved: None if (id(saved), saved._version) == own else saved.detach(),
        lambda saved: compute() if saved is None else saved,
    )


# Maps a word of the table of families to the layer's kind in the report and its fused form.
FORMS: dict[str, tuple[str, Form]] = {
    "linear": ("linear", _linear),
    "linear_4bit": ("4-bit linear", _linear_4bit),
    "conv1d": ("linear", _conv1d),
    "layer_norm": ("LayerNorm", _layer_norm),
    "rms_norm": ("RMSNorm", _rms_norm),
    "zero_centered_rms_norm": ("RMSNorm", _zero_centered_rms_norm),
    "gelu_tanh": ("GELU", _gelu_tanh),
    "swiglu": ("SwiGLU", _swiglu),
}
# The attributes that those forms read.
ATTRIBUTES = {
    "linear": ("weight", "bias"),
    "linear_4bit": ("weight", "bias", "compute_dtype", "compute_type_is_set", "set_compute_type"),
    "conv1d": ("weight", "bias"),
    "layer_norm": ("weight", "bias", "eps", "normalized_shape"),
    "rms_norm": ("weight", "variance_epsilon"),
    "zero_centered_rms_norm": ("weight", "eps"),
    "swiglu": ("gate_proj", "up_proj", "down_proj", "act_fn"),
}


def plugin_form(plugin: Plugin, config: _C.Config) -> Form:
    native = _C.Layer(config, plugin.name, to_json(plugin.params, f"the params of {plugin.name}"))

    def form(_: Site, layer: nn.Module, /, *args: Any, **kwargs: Any) -> Tensor | str:
        if len(args) != 1 or kwargs or not isinstance(args[0], Tensor):
            return "other arguments than one tensor"
        if is_torch_transforming() or torch.is_autocast_enabled(args[0].device.type):
            return "autocast, or a transform of torch"
        inputs = [args[0], *(getattr(layer, name) for name in plugin.tensors)]
        return special_among(*inputs) or native.apply(plugin.operation, inputs, layer.training)[0]

    return form


def is_patched(layer: nn.Module) -> bool:
    """True if other code has replaced the forward of the layer or of its class."""
    kind = type(layer)
    if not is_original(kind.forward, kind.__module__, f"{kind.__qualname__}.forward"):
        return True
    # Code that undoes a patch often leaves the class's forward as an attribute of the layer.
    return getattr(layer.forward, "__func__", None) is not kind.forward and not is_own_method(layer.forward)


def swap_forward(site: Site, form: Form) -> None:
    site.skipped_child = "act_fn" if form is _swiglu else ""
    site.forward = _forward_for(type(site.module).forward, form)
    set_method(site.module, "forward", site.forward)


def set_use_kernels(model: Any, /, *args: Any, **kwargs: Any) -> None:
    """transformers calls this whenever a loaded model changes between training and evaluation.

    It resets the forward of each layer for which the Hub has no kernel, so the fused forwards are put back.
    """
    type(model).set_use_kernels(model, *args, **kwargs)
    for layer in model.modules():
        if (site := sites.get(id(layer))) and site.forward and "forward" not in vars(layer):
            set_method(layer, "forward", site.forward)


def _forward_for(original: Callable[..., Any], form: Form) -> Callable[..., Any]:
    def unless_patched(site: Site, layer: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        return form(site, layer, *args, **kwargs) if type(layer).forward is original else PATCHED

    @functools.wraps(original)
    def forward(layer: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        output = attempt(layer, unless_patched, layer, *args, **kwargs)
        return type(layer).forward(layer, *args, **kwargs) if output is None else output

    return forward
