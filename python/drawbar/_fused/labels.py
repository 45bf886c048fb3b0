"""Finds the positions that a model's loss reads, and tells its backbone and its head while the model runs."""

import functools
import inspect
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from drawbar._fused.late_logits import with_late_logits

IGNORED = -100
CAUSAL = ("ForCausalLM", "LMHeadModel")
# Other models, such as those for question answering, have a loss in which the padding takes part.
TASKS = (*CAUSAL, "ForMaskedLM", "ForTokenClassification", "ForSequenceClassification")


@dataclass
class Labels:
    model: Any
    arguments: dict[str, Any]  # those of the model's forward
    is_read: Tensor  # [batch, time]


_running: ContextVar[Labels | None] = ContextVar("labels", default=None)


def running_labels(part: nn.Module) -> Labels | None:
    """Returns the labels of the running model, if this is its backbone or its head."""
    labels = None if torch.compiler.is_compiling() else _running.get()
    return labels if labels and part in labels.model._modules.values() else None


def arguments_of(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    return dict(zip(_parameter_names(type(module).forward)[1:], args, strict=False)) | kwargs if args else kwargs


@functools.cache
def _parameter_names(function: Callable[..., Any]) -> list[str]:
    return list(inspect.signature(function).parameters)


def targets_of(labels: Any, shift_labels: Any = None, ignore_index: int = IGNORED, **_: Any) -> Any:
    """Returns the token that each position of a causal language model is to predict."""
    return F.pad(labels, (0, 1), value=ignore_index)[..., 1:] if shift_labels is None else shift_labels


def model_forward(own_forward: Callable[..., Any] | None) -> Callable[..., Any]:
    """`own_forward` is one that TRL has given the model."""

    def forward(model: Any, /, *args: Any, **kwargs: Any) -> Any:
        call = own_forward or type(model).forward
        if torch.compiler.is_compiling():
            return call(model, *args, **kwargs)
        arguments = arguments_of(model, args, kwargs)
        is_read = _read_positions(model, arguments)
        token = _running.set(None if is_read is None else Labels(model, arguments, is_read))
        try:
            return with_late_logits(call(model, *args, **kwargs))
        finally:
            _running.reset(token)

    return forward


def _read_positions(model: Any, arguments: dict[str, Any]) -> Tensor | None:
    name, labels = type(model).__name__, arguments.get("labels")
    given = arguments.get("shift_labels") if name.endswith(CAUSAL) and "shift_labels" in arguments else None
    given = labels if given is None else given
    if type(given) is not Tensor:
        return None
    if name.endswith("ForSequenceClassification"):
        return _pooled_positions(model, arguments)
    if given.dim() != 2:
        return None
    if not name.endswith(CAUSAL):
        return given != IGNORED
    targets: Tensor = targets_of(**{"labels": None} | arguments)
    return targets != arguments.get("ignore_index", IGNORED)


def _pooled_positions(model: Any, arguments: dict[str, Any]) -> Tensor | None:
    """An encoder reads the first position. A decoder reads the last that has no padding token, whatever the mask says."""
    mask, tokens = arguments.get("attention_mask"), arguments.get("input_ids")
    if type(mask) is not Tensor or mask.dim() != 2 or mask.numel() == 0:
        return None
    padding_token = model.config.get_text_config().pad_token_id
    if tokens is None or padding_token is None:
        is_read = torch.zeros_like(mask, dtype=torch.bool)
        is_read[:, -1] = True
    else:
        is_read = tokens != padding_token
    is_read[:, 0] = True
    return is_read
