"""Fused attention for any model of transformers, through its AttentionInterface.

It is registered in front of "sdpa" under that same name, so a model's config and masks stay as they are.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from drawbar import _C
from drawbar._fused.known import PATCHED, is_original, is_unpatched
from drawbar._fused.packing import Packing, running_packing
from drawbar._fused.site import Site, attempt

_SDPA = "transformers.integrations.sdpa_attention"
# The further arguments that transformers' sdpa reads in any known release. It ignores all others.
_OPTIONS = ("position_bias", "softcap", "cache", "head_mask", "output_attentions")
# From this length on, the scores of a block of queries outgrow the cache, while torch's kernel also cuts the keys.
LONG_ROW = 2048


def is_attention(module: nn.Module) -> bool:
    return type(module).__name__.endswith("Attention") and hasattr(vars(module).get("config"), "_attn_implementation")


def register_for(module: Any) -> str:
    """Registers the fused attention. Returns why this module will not run fused, or "" if it may."""
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    if module.config._attn_implementation != "sdpa":
        return f'its implementation is "{module.config._attn_implementation}"'
    current = ALL_ATTENTION_FUNCTIONS["sdpa"]
    if is_original(current, _SDPA, "sdpa_attention_forward"):
        ALL_ATTENTION_FUNCTIONS.register("sdpa", _in_front_of(current))
    elif getattr(current, "__globals__", None) is not globals():
        return PATCHED
    return ""


def _in_front_of(sdpa: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(sdpa)
    def attention(module: nn.Module, *args: Any, **kwargs: Any) -> Any:
        output = attempt(module, _attention, *args, **kwargs)
        if output is not None:
            return output, None
        if (packing := running_packing()) is None:
            return sdpa(module, *args, **kwargs)
        # The model's mask is that of the padded batch.
        output, weights = sdpa(module, *map(packing.unpack_heads, args[:3]), *args[3:], **kwargs)
        return packing.pack(output), weights

    return attention


def _attention(
    site: Site,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    *by_position: Any,
    **options: Any,
) -> Tensor | str:
    """Takes [batch, heads, time, width]. Returns [batch, time, heads, width], or the reason for not fusing."""
    if not is_unpatched("torch.nn.functional", "scaled_dot_product_attention") or not is_unpatched(_SDPA, "repeat_kv"):
        return PATCHED
    if dropout > 0:
        return "dropout"
    given = [name for name in _OPTIONS if options.get(name) is not None and options[name] is not False]
    if given or by_position:
        return f"the argument {given[0] if given else _OPTIONS[0]}"
    if obstacle := site.obstacle(query, key, value):
        return obstacle
    if query.dim() != 4 or key.dim() != 4 or query.shape[2] != key.shape[2]:
        return "keys from a cache or another sequence"
    batch, heads, time, width = query.shape
    groups = getattr(site.module, "num_key_value_groups", 1)
    if width % 2 or heads % groups or not key.shape == value.shape == (batch, heads // groups, time, width):
        return "the shape of its heads"

    visible: Tensor | str | None = None
    packing = running_packing()
    if attention_mask is not None and is_causal:
        visible = "a mask beside is_causal"
    elif packing is not None:
        visible = _visible_keys_in_row(attention_mask, packing)
    elif attention_mask is not None:
        visible = _visible_keys(attention_mask, batch, time)
    elif not (getattr(site.module, "is_causal", True) if is_causal is None else is_causal):
        visible = "torch's is as fast when every key is visible"
    elif time >= LONG_ROW and query.dtype == torch.float32:
        visible = "torch's is faster on long, full rows"
    if isinstance(visible, str):
        return visible
    if scaling is not None and not math.isclose(scaling, width**-0.5):
        query = query * (scaling * width**0.5)
    output = site.operations().attention(query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2), visible)
    return output.view(batch, time, heads, width)


def _visible_keys_in_row(mask: Any, packing: Packing) -> Tensor | str:
    if mask not in packing.key_ranges:
        visible = _visible_keys(mask, *packing.shape)
        packing.key_ranges[mask] = visible if isinstance(visible, str) else packing.pack_ranges(visible)
    return packing.key_ranges[mask]


def _visible_keys(mask: Tensor, batch: int, time: int) -> Tensor | str:
    if type(mask) is not Tensor or mask.dtype != torch.bool or not mask.is_cpu:
        return "a mask that is not boolean"
    if mask.dim() != 4 or mask.shape[0] not in (1, batch) or mask.shape[1:] not in ((1, 1, time), (1, time, time)):
        return "the shape of its mask"
    visible = _C.FusedOperations.visible_keys(mask[:, 0])
    return "a mask with gaps" if visible is None else visible.expand(batch, time, 2)
