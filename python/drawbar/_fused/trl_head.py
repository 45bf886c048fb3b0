"""The fused form of TRL's chunked head, which its trainers use in place of a model's logits and loss."""

import sys
from typing import Any

from torch import Tensor, nn

from drawbar import _C
from drawbar._fused.known import PATCHED, is_original, module_of, unknown_release
from drawbar._fused.labels import NO_LABELS, running_labels
from drawbar._fused.late_logits import rows_with_label
from drawbar._fused.loss import are_classes
from drawbar._fused.site import FUSED, Site, attempt
from drawbar._zero.sharded import keep_until_backward

_KERNELS = "trl.kernels.chunked_logprob"


def has_trl_head(model: nn.Module) -> bool:
    """True if TRL has given the model a forward of its own."""
    return module_of(vars(model).get("forward")).startswith("trl.")


def register() -> str:
    """Installs the fused head in TRL. Returns why it will not run fused, or "" if it may."""
    if refusal := unknown_release("trl"):
        return refusal
    caller: Any = sys.modules["trl.trainer.utils"]
    if caller._ChunkedLogProbFunction not in (_Head, sys.modules[_KERNELS].ChunkedLogProbFunction):
        return PATCHED
    _Head.own, caller._ChunkedLogProbFunction = sys.modules[_KERNELS].ChunkedLogProbFunction, _Head
    return ""


class _Head:
    """TRL's forward calls this in place of its own autograd function."""

    own: Any

    @staticmethod
    def apply(hidden: Tensor, weight: Tensor, *args: Any) -> Any:
        outputs = attempt(weight, _of_labelled_rows, hidden, weight, *args)
        return _Head.own.apply(hidden, weight, *args) if outputs is None else outputs


def _of_labelled_rows(site: Site, hidden: Tensor, weight: Tensor, bias: Any, targets: Tensor, *args: Any) -> Any:
    """On a CPU, TRL gives its head every row, and then sets the results of those without a label to zero."""
    if not site.rows or (chosen := site.rows.attempt(_labelled_rows, len(targets))) is None:
        return _log_probabilities(site, hidden, weight, bias, targets, *args)
    rows, axis = chosen
    inputs = hidden.index_select(0, rows), weight, bias, targets.index_select(0, rows), *args
    outputs: Any = _log_probabilities(site, *inputs)
    if isinstance(outputs, str):
        # TRL's own function now gets all rows, so the report must not say that any were skipped.
        site.rows.outcomes = site.rows.outcomes - {FUSED} | {"TRL's head runs unfused"}
        return outputs
    outputs = [None if one is None else one.new_zeros(len(targets)).index_copy(0, rows, one) for one in outputs]
    return [axis.sum(one.float()).to(one.dtype) if axis and one is not None else one for one in outputs]


def _labelled_rows(site: Site, count: int) -> tuple[Tensor, _C.Axis | None] | str:
    if (labels := running_labels(site.module)) is None:
        return NO_LABELS
    has_label = labels.is_read if labels.arguments.get("shift_labels") is not None else labels.is_read[:, :-1]
    return (
        labels.share_out(rows_with_label(has_label))
        if has_label.numel() == count
        else "labels that do not fit the logits"
    )


def _log_probabilities(
    site: Site,
    hidden: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    targets: Tensor,
    temperature: float,
    chunk_size: int,
    final_logit_softcapping: float | None = None,
    logit_scale: float = 1.0,
    outputs: tuple[str, ...] = ("log_sum_sq_probs",),  # by default TRL asks for all, and this one is not fused
    *restrictions: Any,
) -> tuple[Tensor | None, ...] | str:
    methods = {name: getattr(_Head.own, name) for name in ("forward", "backward")}
    if not all(is_original(method, _KERNELS, f"ChunkedLogProbFunction.{name}") for name, method in methods.items()):
        return PATCHED
    if bias is not None or temperature != 1 or logit_scale != 1 or final_logit_softcapping is not None:
        return "a bias, scale or cap on the logits"
    if "log_sum_sq_probs" in outputs or any(restriction is not None for restriction in restrictions):
        return "an option of TRL's head"
    # TRL all-gathers a sharded head for its forward alone, and again within its own backward.
    if not keep_until_backward(weight):
        return "a sharded head outside the model's forward"
    if obstacle := site.obstacle(hidden, weight):
        return obstacle
    if not are_classes(targets, len(weight)):
        return "labels that do not fit the logits"
    losses, entropies, mean_logits, best_classes = site.operations().head_statistics(hidden, weight, targets)
    return (
        -losses,
        entropies if "entropy" in outputs else None,
        None,
        mean_logits.detach() if "mean_logits" in outputs else None,
        best_classes == targets if "is_top1" in outputs else None,
        None,
    )
