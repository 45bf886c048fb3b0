"""The head and the fused loss of transformers' causal language models, through their `loss_function`."""

import sys
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from drawbar._fused.known import PATCHED, is_original, is_unpatched
from drawbar._fused.labels import CAUSAL, IGNORED, NO_LABELS, Labels, running_labels, targets_of
from drawbar._fused.late_logits import LateLogits, UnmadeLogits, late_logits, unmade_logits
from drawbar._fused.site import Site, attempt, hooks_of, set_method, special_among

_LOSSES = "transformers.loss.loss_utils"
# From this many on, the loss makes its logits in chunks. That costs a further matmul, so without activation
# checkpointing it starts only at eight times as many.
MANY_LOGITS = 1 << 25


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
    if special := special_among(input, head.weight, head.bias):
        return special
    # The ranks that share out the rows must choose alike.
    rows, axis = labels.share_out(labels.head_rows)
    count = len(labels.head_rows) // (axis.size if axis else 1)
    if _are_too_many(site, labels.model, head, count) and not site.obstacle(input, head.weight):
        return unmade_logits(input, head.weight, rows)
    linear = F.linear if site.obstacle(input, head.weight, head.bias) else site.operations().linear
    return late_logits(input, head.weight, head.bias, rows, linear)


def _are_too_many(site: Site, model: Any, head: Any, rows: int) -> bool:
    """The copy of the head's weight must be smaller than the logits and their gradient, which it saves."""
    count = rows * head.out_features
    if head.bias is not None or rows < head.in_features or count < MANY_LOGITS:
        return False
    # transformers' layers have this switch.
    switches = (vars(module).get("gradient_checkpointing") is True for module in model.modules())
    return count >= 8 * MANY_LOGITS or site.is_recomputed or any(switches)


def _loss_function(model: Any, /, logits: Any, labels: Tensor, *args: Any, **kwargs: Any) -> Any:
    running = running_labels(model.lm_head)
    if not (isinstance(logits, LateLogits) and len(args) <= 1 and running and _are_running(running, labels, kwargs)):
        return _loss_of(model, False, logits, labels, *args, **kwargs)
    targets = targets_of(labels, **kwargs).flatten().to(logits.device)
    kwargs = kwargs | {"shift_labels": targets.index_select(0, logits.rows.labelled)}
    axis = None if running.head_rows is None else running.share_out(running.head_rows)[1]
    if axis and kwargs.get("num_items_in_batch") is None:
        kwargs["num_items_in_batch"] = running.is_read.sum()
    loss = (
        attempt(model, _causal_loss, True, logits, labels, *args, **kwargs)
        if isinstance(logits, UnmadeLogits)
        else None
    )
    loss = _loss_of(model, True, logits.for_loss(), labels, *args, **kwargs) if loss is None else loss
    return axis.sum(loss) if axis else loss


def _loss_of(model: Any, are_private: bool, /, *args: Any, **kwargs: Any) -> Any:
    loss = attempt(model, _causal_loss, are_private, *args, **kwargs)
    return _usual_loss(model)(*args, **kwargs) if loss is None else loss


def _are_running(running: Labels, labels: Tensor, options: dict[str, Any]) -> bool:
    """True if the loss gets the labels by which the head has chosen its rows."""
    given = options | {"labels": labels}
    names = "labels", "shift_labels", "ignore_index"
    return all(given.get(name) is running.arguments.get(name) for name in names)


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
    unmade = logits if are_private and isinstance(logits, UnmadeLogits) else None
    if obstacle := site.obstacle(logits) if unmade is None else "":
        return obstacle
    targets = targets_of(labels, shift_labels, ignore_index)
    is_counted = targets != ignore_index
    fits = logits.shape[-1] == vocab_size and (unmade is not None or targets.numel() * vocab_size == logits.numel())
    # Bad labels go to transformers' own loss, which raises the errors that its users know.
    if not fits or not are_classes(targets[is_counted], vocab_size):
        return "labels that do not fit the logits"
    targets, operations = targets.masked_fill(~is_counted, IGNORED), site.operations()
    if unmade is None:
        total = operations.logit_losses(logits, targets, not are_private).sum()
    else:
        total = unmade.losses(operations.row_losses, targets).sum()
    # If all labels are ignored, this matches torch: the mean is NaN, and the gradient is zero.
    return total / (is_counted.sum() if num_items_in_batch is None else num_items_in_batch)


def are_classes(targets: Tensor, classes: int) -> bool:
    is_plain = type(targets) is Tensor and targets.is_cpu and targets.dtype == torch.int64
    return is_plain and bool(((targets >= 0) & (targets < classes)).all())
