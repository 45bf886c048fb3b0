"""The head and the fused loss of transformers' causal language models, through their `loss_function`."""

import sys
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from drawbar._fused.known import PATCHED, is_original, is_unpatched
from drawbar._fused.labels import CAUSAL, IGNORED, NO_LABELS, running_labels, targets_of
from drawbar._fused.late_logits import LateLogits, late_logits
from drawbar._fused.site import Site, attempt, hooks_of, set_method, special_among

_LOSSES = "transformers.loss.loss_utils"


def has_causal_loss(module: nn.Module) -> bool:
    is_language_model = hasattr(type(module), "loss_function") and "lm_head" in module._modules
    return is_language_model and _LOSSES in sys.modules and _usual_loss(module) is _usual_loss(None)


def swap_loss(model: nn.Module) -> str:
    """Installs the fused loss. Returns why it will not run fused, or "" if it may."""
    if vars(model).get("_loss_function", _usual_loss(model)) is not _usual_loss(model):
        return "the model has its own loss_function"
    set_method(model, "_loss_function", _loss_function)
    return ""


def has_usual_loss(model: Any) -> bool:
    """True if no program has replaced the model's loss, so that it reads only the positions with a label."""
    own = vars(model).get("_loss_function")
    if not type(model).__name__.endswith(CAUSAL):
        return own is None
    return getattr(own, "__func__", None) is _loss_function and _is_loss_unpatched(model)


def labelled_head(site: Site, head: Any, input: Tensor) -> Tensor | str:
    """The form of a head that computes only the rows with a label."""
    labels = running_labels(head)
    if labels is None or labels.head_rows is None:
        return f"{NO_LABELS}, or computes no gradient"
    if not has_usual_loss(labels.model) or not is_unpatched(F.__name__, "linear"):
        return PATCHED
    if hooks_of(head):
        return "a hook on lm_head"
    if input.shape[:-1] != labels.is_read.shape:
        return "labels that do not fit the logits"
    return special_among(input, head.weight, head.bias) or late_logits(input, head.weight, head.bias, labels.head_rows)


def _loss_function(model: Any, /, logits: Any, labels: Tensor, *args: Any, **kwargs: Any) -> Any:
    are_private = type(logits) is LateLogits and len(args) <= 1 and _are_running(model, labels, kwargs)
    if are_private:
        targets = targets_of(labels, **kwargs).flatten().to(logits.device)
        logits, kwargs = logits.for_loss(), kwargs | {"shift_labels": targets.index_select(0, logits.rows.labelled)}
    loss = attempt(model, _causal_loss, are_private, logits, labels, *args, **kwargs)
    return _usual_loss(model)(logits, labels, *args, **kwargs) if loss is None else loss


def _are_running(model: Any, labels: Tensor, options: dict[str, Any]) -> bool:
    """True if the loss gets the labels by which the head has chosen its rows."""
    running, given = running_labels(model.lm_head), options | {"labels": labels}
    names = "labels", "shift_labels", "ignore_index"
    return running is not None and all(given.get(name) is running.arguments.get(name) for name in names)


def _is_loss_unpatched(model: nn.Module) -> bool:
    are_unpatched = is_unpatched(_LOSSES, "fixed_cross_entropy") and is_unpatched(F.__name__, "cross_entropy")
    return are_unpatched and is_original(_usual_loss(model), _LOSSES, "ForCausalLMLoss")


def _usual_loss(model: nn.Module | None) -> Any:
    losses = sys.modules[_LOSSES].LOSS_MAPPING
    return losses.get(getattr(model, "loss_type", None), losses["ForCausalLM"])


def _causal_loss(
    site: Site,
    are_private: bool,  # no program has the logits
    logits: Tensor,
    labels: Tensor,
    vocab_size: int,
    num_items_in_batch: Tensor | int | None = None,
    ignore_index: int = IGNORED,
    shift_labels: Tensor | None = None,
    **_: Any,
) -> Tensor | str:
    if not _is_loss_unpatched(site.module):
        return PATCHED
    if obstacle := site.obstacle(logits):
        return obstacle
    targets = targets_of(labels, shift_labels, ignore_index)
    is_counted = targets != ignore_index
    fits = logits.shape[-1] == vocab_size and targets.numel() * vocab_size == logits.numel()
    # Bad labels go to transformers' own loss, which raises the errors that its users know.
    if not fits or not are_classes(targets[is_counted], vocab_size):
        return "labels that do not fit the logits"
    total = site.operations().logit_losses(logits, targets.masked_fill(~is_counted, IGNORED), not are_private).sum()
    # If all labels are ignored, this matches torch: the mean is NaN, and the gradient is zero.
    return total / (is_counted.sum() if num_items_in_batch is None else num_items_in_batch)


def are_classes(targets: Tensor, classes: int) -> bool:
    is_plain = type(targets) is Tensor and targets.is_cpu and targets.dtype == torch.int64
    return is_plain and bool(((targets >= 0) & (targets < classes)).all())
