"""Cuts the sequences among a forward's arguments to a curriculum's length. Shapes in names: B batch, T time."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from drawbar._errors import InputError
from drawbar._fused.labels import IGNORED

_INPUTS = ("input_ids", "inputs_embeds")
_TARGETS = ("decoder_input_ids", "decoder_inputs_embeds", "labels")
# These have time as their last dimension, whatever comes before it.
_TIME_LAST = ("position_ids", "cache_position")
# These count the tokens in a way that a cut would break.
_UNCUTTABLE = ("past_key_values", "cu_seq_lens_q")


def tokens_among(arguments: Mapping[str, Any], may_guess: bool) -> str | None:
    """Returns the name of the tokens' argument. The guess is the first tensor, if it has rows of integers."""
    tensors = {name: value for name, value in arguments.items() if isinstance(value, Tensor)}
    if named := next((name for name in _INPUTS if name in tensors), None):
        return named
    first = next(iter(tensors), None)
    is_tokens = first is not None and tensors[first].dim() == 2 and tensors[first].dtype in (torch.int32, torch.int64)
    return first if may_guess and is_tokens else None


def token_shape(name: str, tokens: Tensor) -> torch.Size:
    return tokens.shape[:-1] if name.endswith("embeds") else tokens.shape


def cut_sequences(arguments: Mapping[str, Any], tokens: str, length: int, has_decoder: bool) -> dict[str, Any]:
    """Returns the arguments that change. With `has_decoder`, the labels are a sequence of their own."""
    tensors = {name: value for name, value in arguments.items() if isinstance(value, Tensor)}
    of_decoder = {name: one for name, one in tensors.items() if name.startswith(("decoder_", "labels")) and has_decoder}
    changed = _cut_alike({name: tensors[name] for name in tensors.keys() - of_decoder.keys()}, tokens, length)
    if target := next((name for name in _TARGETS if name in of_decoder and of_decoder[name].dim() > 1), None):
        changed |= _cut_alike(of_decoder, target, length)
    if changed and (name := next((name for name in _UNCUTTABLE if arguments.get(name) is not None), None)):
        raise InputError(
            f'"curriculum_learning" cannot cut a batch with `{name}`; cut it to engine.curriculum_seqlen()'
        )

    # transformers' Trainer divides the summed loss by its count of the whole step's labels, from before the cut.
    labels = "shift_labels" if "shift_labels" in changed else "labels"
    if labels in changed and (items := arguments.get("num_items_in_batch")) is not None:
        first = int(labels == "labels" and not has_decoder)  # a causal model never predicts its first label
        kept, whole = (one[labels][..., first:].ne(IGNORED).sum().clamp(min=1) for one in (changed, tensors))
        changed["num_items_in_batch"] = items * kept / whole
    return changed


def _cut_alike(tensors: Mapping[str, Tensor], tokens: str, length: int) -> dict[str, Any]:
    shape = token_shape(tokens, tensors[tokens])
    width, time = shape[-1], len(shape) - 1
    if width <= length:
        return {}
    starts_b = _starts_after_padding(tensors.get("attention_mask"), shape, length)
    changed = {}
    for name, tensor in tensors.items():
        # Floats in the tokens' shape are no labels of tokens, but those of as many classes.
        is_classes = name == "labels" and tensor.is_floating_point() and tensor.dim() == len(shape)
        if name.endswith("attention_mask") and tensor.dim() > len(shape) and tensor.shape[-2:] == (width, width):
            changed[name] = tensor[..., :length, :length]
        elif tensor.shape[: len(shape)] == shape and not is_classes:
            changed[name] = tensor.narrow(time, 0, length) if starts_b is None else _rows_from(tensor, starts_b, length)
        elif name.endswith(_TIME_LAST) and tensor.shape[-1:] == (width,):
            changed[name] = tensor[..., :length]
    return {name: tensor.contiguous() for name, tensor in changed.items()}


def _starts_after_padding(mask_bt: Tensor | None, shape: torch.Size, length: int) -> Tensor | None:
    """Returns where each row's cut starts, or None if all start at 0. A cut from 0 may hold nothing but padding."""
    if mask_bt is None or mask_bt.shape != shape or len(shape) != 2 or mask_bt[:, 0].all():
        return None
    return mask_bt.ne(0).int().argmax(1).clamp(max=shape[1] - length)


def _rows_from(tensor: Tensor, starts_b: Tensor, length: int) -> Tensor:
    return torch.stack([row[start : start + length] for row, start in zip(tensor, starts_b.tolist(), strict=True)])
