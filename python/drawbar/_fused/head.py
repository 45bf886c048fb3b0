"""A causal language model's head and loss as one operation. The model's output has logits all the same."""

import contextlib
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from drawbar._errors import Error
from drawbar._fused.layers import Operations, are_plain, can_be_skipped

IGNORED = -100
_SHAPE_QUESTIONS = {"dim", "size", "numel", "is_floating_point", "__len__", "shape", "ndim", "dtype", "device"}


class LazyLogits(Tensor):
    """They are worked out when something uses them."""

    hidden: Tensor
    weight: Tensor
    weight_version: int
    values_or_none: Tensor | None

    @staticmethod
    def of(hidden: Tensor, weight: Tensor) -> "LazyLogits":
        logits = hidden.new_full((), torch.nan).expand(*hidden.shape[:-1], len(weight)).as_subclass(LazyLogits)
        vars(logits).update(hidden=hidden, weight=weight, weight_version=weight._version, values_or_none=None)
        return logits

    @classmethod
    def __torch_function__(cls, function: Any, _: object, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(function.__self__, "__name__", "") if function.__name__ == "__get__" else function.__name__
        if name in _SHAPE_QUESTIONS:
            with torch._C.DisableTorchFunctionSubclass():
                return function(*args, **kwargs or {})
        args, kwargs = pytree.tree_map_only(LazyLogits, LazyLogits._worked_out, (args, kwargs or {}))
        return function(*args, **kwargs)

    def _worked_out(self) -> Tensor:
        if self.values_or_none is None:
            if self.weight._version != self.weight_version:
                raise Error('with "fused_layers", logits are worked out when they are used; use them before the step')
            with torch.enable_grad():
                self.values_or_none = F.linear(self.hidden, self.weight)
        return self.values_or_none


def causal_lm(fused: Operations, module: Any, *args: Any, **kwargs: Any) -> Any:
    head, usual_loss = module.lm_head, module.loss_function
    is_usual = getattr(usual_loss, "__qualname__", "") == "ForCausalLMLoss" and usual_loss.__module__.startswith(
        "transformers."
    )
    if kwargs.get("labels") is None or not torch.is_grad_enabled() or not is_usual:
        return NotImplemented
    if type(head) is not nn.Linear or head.bias is not None or not can_be_skipped(head) or not are_plain(head.weight):
        return NotImplemented
    if torch.is_autocast_enabled(head.weight.device.type):
        return NotImplemented

    def loss(logits: LazyLogits, labels: Tensor, vocab_size: int, **options: Any) -> Tensor:
        ignored, targets = options.get("ignore_index", IGNORED), options.get("shift_labels")
        if targets is None:
            targets = F.pad(labels, (0, 1), value=ignored)[..., 1:]
        targets = targets.masked_fill(targets == ignored, IGNORED).to(logits.device)
        count = options.get("num_items_in_batch")
        total = fused().row_losses(logits.hidden, logits.weight, targets).sum()
        count = targets.ne(IGNORED).sum() if count is None else count
        return total / (count.to(total.device) if isinstance(count, Tensor) else count)

    with contextlib.ExitStack() as changes:
        changes.enter_context(_set(head, "forward", lambda hidden: LazyLogits.of(hidden, head.weight)))
        changes.enter_context(_set(module, "_loss_function", loss))
        # The head's gradient is dense, so the embedding's few rows can be added to it.
        table = module.get_input_embeddings()
        if type(table) is nn.Embedding and table.weight is head.weight and not table.scale_grad_by_freq:
            changes.enter_context(_set(table, "sparse", head.weight.is_cpu or table.sparse))
        return type(module).forward(module, *args, **kwargs)


@contextlib.contextmanager
def _set(module: nn.Module, name: str, value: Any) -> Any:
    before = {name: vars(module)[name]} if name in vars(module) else {}
    vars(module)[name] = value
    try:
        yield
    finally:
        del vars(module)[name]
        vars(module).update(before)
