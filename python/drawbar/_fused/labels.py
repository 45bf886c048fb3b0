"""Finds the positions that a model's loss reads, and tells its backbone and its head while the model runs."""

import functools
import inspect
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from drawbar import _C
from drawbar._fused.known import is_torch_transforming
from drawbar._fused.late_logits import rows_with_label, with_late_logits
from drawbar._fused.site import has_dispatch_mode

IGNORED = -100
NO_LABELS = "the call has no labels for its tokens"
CAUSAL = ("ForCausalLM", "LMHeadModel")
# Other models, such as those for question answering, have a loss in which the padding takes part.
TASKS = (*CAUSAL, "ForMaskedLM", "ForTokenClassification", "ForSequenceClassification")


@dataclass
class Labels:
    model: Any
    arguments: dict[str, Any]  # those of the model's forward
    is_read: Tensor  # [batch, time]
    head_rows: Tensor | None  # the flat indices of those, if the model's own head is to train on them
    axis: _C.Axis | None  # its ranks have the same samples

    def share_out(self, rows: Tensor) -> tuple[Tensor, _C.Axis | None]:
        """Returns the rows of the head that this rank computes, and the ranks over which to sum the results."""
        if self.axis is None or len(rows) < self.axis.size:
            return rows, None
        return rows.tensor_split(self.axis.size)[self.axis.rank], self.axis


_running: ContextVar[Labels | None] = ContextVar("labels", default=None)


def running_labels(part: nn.Module) -> Labels | None:
    """Returns the labels of the running model, if this is its backbone or its head."""
    labels = None if torch.compiler.is_compiling() else _running.get()
    return labels if labels and part in labels.model._modules.values() else None


def arguments_of(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    names = list(signature_of(type(module).forward))[1:]
    return dict(zip(names, args, strict=False)) | kwargs


@functools.cache
def signature_of(function: Callable[..., Any]) -> Mapping[str, inspect.Parameter]:
    return inspect.signature(function).parameters


def targets_of(labels: Any, shift_labels: Any = None, ignore_index: int = IGNORED, **_: Any) -> Any:
    """Returns the token that each position of a causal language model is to predict."""
    return F.pad(labels, (0, 1), value=ignore_index)[..., 1:] if shift_labels is None else shift_labels


def model_forward(own_forward: Callable[..., Any] | None, axis: _C.Axis | None) -> Callable[..., Any]:
    """`own_forward` is one that TRL has given the model."""

    def forward(model: Any, /, *args: Any, **kwargs: Any) -> Any:
        call = own_forward or type(model).forward
        if torch.compiler.is_compiling():
            return call(model, *args, **kwargs)
        token = _running.set(_labels_in(model, arguments_of(model, args, kwargs), axis))
        try:
            return with_late_logits(call(model, *args, **kwargs))
        finally:
            _running.reset(token)

    return forward


def _labels_in(model: Any, arguments: dict[str, Any], axis: _C.Axis | None) -> Labels | None:
    is_read = None if is_torch_transforming() or _hides_values() else _read_positions(model, arguments)
    if is_read is None:
        return None
    uses_head = type(model).__name__.endswith(CAUSAL) and not arguments.get("fused_lm_head")
    trains_head = uses_head and arguments.get("labels") is not None and torch.is_grad_enabled()
    # Counting the rows waits for a GPU, which costs least before the blocks have been queued.
    return Labels(model, arguments, is_read, rows_with_label(is_read) if trains_head else None, axis)


def _hides_values() -> bool:
    """True under fake tensors, torch.export and the capture of a CUDA graph, where no shape may depend on values."""
    is_capturing = torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()
    return is_capturing or has_dispatch_mode()


def _read_positions(model: Any, arguments: dict[str, Any]) -> Tensor | None:
    name, labels = type(model).__name__, arguments.get("labels")
    given = arguments.get("shift_labels") if name.endswith(CAUSAL) else None
    given = labels if given is None else given
    if type(given) is not Tensor or given.is_meta:
        return None
    if name.endswith("ForSequenceClassification"):
        return _pooled_positions(model, arguments)
    if given.dim() != 2:
        return None
    if not name.endswith(CAUSAL):
        return given != IGNORED
    targets: Tensor = targets_of(**{"labels": None} | arguments)
    return targets.ne(arguments.get("ignore_index", IGNORED))


def _pooled_positions(model: Any, arguments: dict[str, Any]) -> Tensor | None:
    """An encoder reads the first position. A decoder reads the last without a padding token, whatever the mask says."""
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
