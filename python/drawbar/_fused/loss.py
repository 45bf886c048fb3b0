"""The fused loss of transformers' causal language models, through their `loss_function`.

The head runs as any linear layer does, so the output's logits are an ordinary tensor.
"""

import sys
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from drawbar._fused.known import PATCHED, is_original, is_unpatched
from drawbar._fused.site import Site, attempt, set_method

IGNORED = -100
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


def _loss_function(model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    loss = attempt(model, _causal_loss, *args, **kwargs)
    return _usual_loss(model)(*args, **kwargs) if loss is None else loss


def _usual_loss(model: nn.Module | None) -> Any:
    losses = sys.modules[_LOSSES].LOSS_MAPPING
    return losses.get(getattr(model, "loss_type", None), losses["ForCausalLM"])


def _causal_loss(
    site: Site,
    logits: Tensor,
    labels: Tensor,
    vocab_size: int,
    num_items_in_batch: Tensor | int | None = None,
    ignore_index: int = IGNORED,
    shift_labels: Tensor | None = None,
    **_: Any,
) -> Tensor | str:
    are_unpatched = is_unpatched(_LOSSES, "fixed_cross_entropy") and is_unpatched(F.__name__, "cross_entropy")
    if not are_unpatched or not is_original(_usual_loss(site.module), _LOSSES, "ForCausalLMLoss"):
        return PATCHED
    if obstacle := site.obstacle(logits):
        return obstacle
    targets = F.pad(labels, (0, 1), value=ignore_index)[..., 1:] if shift_labels is None else shift_labels
    is_counted = targets != ignore_index
    fits = logits.shape[-1] == vocab_size and targets.numel() * vocab_size == logits.numel()
    # Bad labels go to transformers' own loss, which raises the errors that its users know.
    if not fits or not are_classes(targets[is_counted], vocab_size):
        return "labels that do not fit the logits"
    total = site.operations().logit_losses(logits, targets.masked_fill(~is_counted, IGNORED)).sum()
    # If all labels are ignored, this matches torch: the mean is NaN, and the gradient is zero.
    return total / (is_counted.sum() if num_items_in_batch is None else num_items_in_batch)


def are_classes(targets: Tensor, classes: int) -> bool:
    is_plain = type(targets) is Tensor and targets.is_cpu and targets.dtype == torch.int64
    return is_plain and bool(((targets >= 0) & (targets < classes)).all())
