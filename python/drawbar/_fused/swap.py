"""Gives the layers that are recognised exactly a fused forward. Their classes, parameters and hooks stay."""

import functools
import inspect
import sys
import types
from collections import Counter
from collections.abc import Callable
from typing import Any

from torch import nn

from drawbar import _C
from drawbar._fused import head, layers

Forward = Callable[..., Any]

# By the qualified name of a class's own forward: what it is called, and its fused form.
_FORWARDS: dict[str, tuple[str, Forward]] = {
    "torch.nn.modules.linear.Linear": ("linear", layers.linear),
    "torch.nn.modules.normalization.LayerNorm": ("LayerNorm", layers.layer_norm),
}
_TRANSFORMERS_5: dict[str, tuple[str, Forward]] = {
    "transformers.pytorch_utils.Conv1D": ("linear", layers.conv1d),
    "transformers.activations.NewGELUActivation": ("GELU", layers.gelu_tanh),
    "transformers.models.gpt2.modeling_gpt2.GPT2Attention": ("attention", layers.gpt2_attention),
    "transformers.models.gpt2.modeling_gpt2.GPT2LMHeadModel": ("head with its loss", head.causal_lm),
    **{
        f"transformers.models.{family.lower()}.modeling_{family.lower()}.{family}{part}": swap
        for family in ("Llama", "Mistral", "Qwen2", "Qwen3", "SmolLM3")
        for part, swap in {
            "RMSNorm": ("RMSNorm", layers.rms_norm),
            "MLP": ("SwiGLU", layers.swiglu_mlp),
            "Attention": ("attention", layers.rotary_attention),
            "DecoderLayer": ("residual", layers.decoder_layer),
            "ForCausalLM": ("head with its loss", head.causal_lm),
        }.items()
    },
}


def swap_layers(model: nn.Module, config: _C.Config) -> None:
    @functools.cache
    def fused(eps: float = 1e-5) -> _C.FusedOperations:
        return _C.FusedOperations(config, eps)

    is_version_5 = getattr(sys.modules.get("transformers"), "__version__", "").startswith("5.")
    known = _FORWARDS | (_TRANSFORMERS_5 if is_version_5 else {})
    counts: Counter[str] = Counter()
    for module in model.modules():
        name = f"{type(module).__module__}.{type(module).__qualname__}"
        own = inspect.unwrap(type(module).forward)
        # Another library may have patched the class or the module.
        is_patched = f"{own.__module__}.{getattr(own, '__qualname__', '')}" != f"{name}.forward"
        if (
            name in known
            and not is_patched
            and getattr(vars(module).get("forward"), "is_fused", "forward" not in vars(module))
        ):
            vars(module)["forward"] = types.MethodType(_forward_with(type(module), known[name][1], fused), module)
            counts[known[name][0]] += 1
    swapped = ", ".join(f"{count} {kind}" for kind, count in counts.items())
    _C.note(f"fused_layers has swapped {swapped or 'nothing, since the model has no layer that it knows'}")


def _forward_with(kind: type[nn.Module], fused_forward: Forward, fused: layers.Operations) -> Forward:
    @functools.wraps(kind.forward)
    def forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        output = fused_forward(fused, module, *args, **kwargs)
        return kind.forward(module, *args, **kwargs) if output is NotImplemented else output

    vars(forward)["is_fused"] = True
    return forward
