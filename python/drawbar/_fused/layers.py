"""The forwards that take the place of a layer's own. Each returns NotImplemented for a call that it does not know."""

import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as all_modules
from torch.overrides import has_torch_function

from drawbar import _C

Operations = Callable[..., _C.FusedOperations]  # by their eps

# Arguments that transformers hands down to every attention, and that its sdpa does not look at.
_IDLE_ARGUMENTS = {"position_ids", "use_cache", "cache_position", "num_items_in_batch", "shift_labels", "ignore_index"}
_HOOK_KINDS = ("forward_hooks", "forward_pre_hooks", "backward_hooks", "backward_pre_hooks")


def can_be_skipped(module: nn.Module) -> bool:
    """Whether nobody would miss its call."""
    hooks = (getattr(module, f"_{kind}") or getattr(all_modules, f"_global_{kind}") for kind in _HOOK_KINDS)
    return not any(hooks) and getattr(vars(module).get("forward"), "is_fused", "forward" not in vars(module))


def are_plain(*tensors: Tensor | None) -> bool:
    """C++ would pass over a subclass's behaviour, such as that of a sharded weight."""
    return not has_torch_function(tensors)


def linear(fused: Operations, module: Any, input: Tensor) -> Any:
    weight, bias = module.weight, module.bias
    if not are_plain(input, weight, bias) or input.is_nested or input.is_sparse:
        return NotImplemented
    return fused().linear(input, weight, bias)


def conv1d(fused: Operations, module: Any, x: Tensor) -> Any:
    return (
        fused().project(x, module.weight, module.bias) if are_plain(x, module.weight, module.bias) else NotImplemented
    )


def layer_norm(fused: Operations, module: Any, input: Tensor) -> Any:
    if module.weight is None or module.weight.dim() != 1 or not are_plain(input, module.weight, module.bias):
        return NotImplemented
    return NotImplemented if input.is_nested else fused(module.eps).layer_norm(input, module.weight, module.bias)


def gelu_tanh(fused: Operations, module: Any, input: Tensor) -> Any:
    return fused().gelu_tanh(input) if are_plain(input) else NotImplemented


def rms_norm(fused: Operations, module: Any, hidden_states: Tensor) -> Any:
    if not are_plain(hidden_states, module.weight) or hidden_states.dtype != module.weight.dtype:
        return NotImplemented
    return fused(module.variance_epsilon).rms_norm(hidden_states, module.weight)


def swiglu_mlp(fused: Operations, module: Any, x: Tensor) -> Any:
    if type(module.act_fn).__name__ not in ("SiLU", "SiLUActivation") or not can_be_skipped(module.act_fn):
        return NotImplemented
    gate, up = module.gate_proj(x), module.up_proj(x)
    return module.down_proj(fused().swiglu(gate, up) if are_plain(gate, up) else module.act_fn(gate) * up)


def decoder_layer(fused: Operations, module: Any, hidden_states: Tensor, *by_position: Any, **kwargs: Any) -> Any:
    norm = module.post_attention_layernorm
    is_known = (
        type(norm) is type(module.input_layernorm) and hasattr(norm, "variance_epsilon") and "forward" in vars(norm)
    )
    if by_position or not is_known or not can_be_skipped(norm) or not are_plain(hidden_states, norm.weight):
        return NotImplemented
    if hidden_states.dtype != norm.weight.dtype:
        return NotImplemented
    defaults = {"attention_mask": None, "position_ids": None, "past_key_values": None, "use_cache": False}
    change, _ = module.self_attn(hidden_states=module.input_layernorm(hidden_states), **defaults | kwargs)
    normal, residual = fused(norm.variance_epsilon).add_and_rms_norm(change, hidden_states, norm.weight)
    return residual + module.mlp(normal)


def rotary_attention(
    fused: Operations,
    module: Any,
    hidden_states: Tensor,
    position_embeddings: Any = None,
    attention_mask: Tensor | None = None,
    past_key_values: Any = None,
    **kwargs: Any,
) -> Any:
    is_dropped = module.training and module.attention_dropout > 0
    if is_dropped or module.scaling != module.head_dim**-0.5 or not are_plain(hidden_states, *position_embeddings):
        return NotImplemented
    if not _is_plainly_causal(module, hidden_states, attention_mask, past_key_values, kwargs):
        return NotImplemented

    def heads_from(part: str) -> Any:
        heads = getattr(module, f"{part}_proj")(hidden_states).unflatten(2, (-1, module.head_dim))
        norm = module._modules.get(f"{part}_norm")  # Qwen3's
        return heads if norm is None else norm(heads)

    queries, keys, values = heads_from("q"), heads_from("k"), heads_from("v")
    cos, sin = position_embeddings if getattr(module, "use_rope", True) else (None, None)  # SmolLM3's
    if past_key_values is not None:
        kept = keys.transpose(1, 2)
        if cos is not None:
            kept = sys.modules[type(module).__module__].apply_rotary_pos_emb(kept[:, :0], kept, cos, sin)[1]
        past_key_values.update(kept, values.transpose(1, 2), module.layer_idx)
    return module.o_proj(fused().rotary_attention(queries, keys, values, cos, sin)), None


def gpt2_attention(
    fused: Operations,
    module: Any,
    hidden_states: Tensor,
    past_key_values: Any = None,
    attention_mask: Tensor | None = None,
    **kwargs: Any,
) -> Any:
    if not are_plain(hidden_states) or module.scaling != module.head_dim**-0.5:
        return NotImplemented
    if not _is_plainly_causal(module, hidden_states, attention_mask, past_key_values, kwargs):
        return NotImplemented
    qkv = module.c_attn(hidden_states)
    if past_key_values is not None:
        _, keys, values = qkv.unflatten(2, (3, -1, module.head_dim)).permute(2, 0, 3, 1, 4)
        past_key_values.update(keys, values, module.layer_idx)
    heads, dropout = qkv.shape[2] // 3 // module.head_dim, module.attn_dropout.p * module.training
    return module.resid_dropout(module.c_proj(fused().causal_attention(qkv, heads, dropout))), None


def _is_plainly_causal(module: Any, x: Tensor, mask: Tensor | None, cache: Any, others: dict[str, Any]) -> bool:
    """Each token sees itself and all before it in `x`, and no more."""
    if cache is not None and (type(cache).__name__ != "DynamicCache" or cache.get_seq_length(module.layer_idx) > 0):
        return False
    are_idle = all(name in _IDLE_ARGUMENTS or value is None or value is False for name, value in others.items())
    is_causal = module.is_causal and others.get("is_causal") is not False
    is_sdpa = module.config._attn_implementation == "sdpa"
    return bool(mask is None and are_idle and is_causal and is_sdpa and x.dim() == 3 and not torch.jit.is_tracing())
