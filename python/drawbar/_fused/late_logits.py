"""Logits of which only the rows with a label are computed, or on a long sequence none, until the program reads them.

The logits have their place in the graph from the start, but no values. A program that takes them from the model's
output gets an ordinary tensor, with the values of that forward, and the loss's gradient then passes through it.
"""

import functools
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch._functorch.pyfunctorch import temporarily_clear_interpreter_stack
from torch.autograd import Function
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import _disable_current_modes

from drawbar._zero.guard import needs_values, without_values
from drawbar._zero.sharded import call_as_unit_of

NEARLY_ALL = "nearly every row has a label"


@dataclass
class _Rows:
    """The graph keeps this, so it holds nothing large."""

    labelled: Tensor  # the indices of the rows that have a label
    shape: torch.Size  # that of the logits
    are_all_computed: bool = False


class LateLogits(Tensor):
    """Any use of its values computes them, and makes it a plain tensor."""

    rows: _Rows
    of_labelled: Tensor
    others: Tensor  # the indices of the other rows
    compute_others: Callable[[], Tensor]

    @classmethod
    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def __torch_function__(cls, function: Any, _: object, args: Any = (), kwargs: Any = None) -> Any:
        with torch._C.DisableTorchFunctionSubclass():
            for value in pytree.tree_leaves((args, kwargs)) if needs_values(function) else ():
                _compute(value)
            return function(*args, **(kwargs or {}))

    def for_loss(self) -> Tensor:
        """Returns the rows that have a label."""
        return _ForLoss.apply(self.of_labelled, self, self.rows)  # type: ignore[no-any-return]


class UnmadeLogits(LateLogits):
    """Not even the rows with a label exist. The loss computes them from `inputs`, a chunk of classes at a time."""

    inputs: tuple[Tensor, Tensor]  # the hidden states and the head's weight

    def for_loss(self) -> Tensor:
        return F.linear(self._of_labelled_rows(), self.inputs[1])

    def losses(self, row_losses: Callable[[Tensor, Tensor, Tensor], Tensor], targets: Tensor) -> Tensor:
        """Returns the cross-entropy of each row that has a label."""
        hidden, weight = self._of_labelled_rows(), self.inputs[1]
        losses = call_as_unit_of(weight, lambda: row_losses(hidden, weight, targets))
        return _Losses.apply(losses, self, self.rows, self.compute_others, targets)  # type: ignore[no-any-return]

    def _of_labelled_rows(self) -> Tensor:
        rows = self.inputs[0].flatten(0, 1)
        return rows if len(rows) == len(self.rows.labelled) else rows.index_select(0, self.rows.labelled)


def unmade_logits(hidden: Tensor, weight: Tensor, labelled: Tensor) -> Tensor:
    """Stands for `F.linear(hidden, weight)`. It keeps a copy of the weight, which may change before they are read."""
    rows = _Rows(labelled, torch.Size((*hidden.shape[:2], len(weight))))
    logits: UnmadeLogits = _WithoutValues.apply(hidden, weight, None, without_values(hidden, rows.shape).detach)
    with torch.no_grad():
        compute = functools.partial(F.linear, hidden.clone(), weight.clone())
    logits.__class__ = UnmadeLogits
    vars(logits).update(rows=rows, inputs=(hidden, weight), compute_others=compute)
    return logits


def rows_with_label(has_label: Tensor) -> Tensor:
    """Returns their flat indices. The first row is always among them, so that no batch is empty."""
    is_chosen = has_label.flatten().clone()
    is_chosen[:1] = True
    return is_chosen.nonzero().squeeze(1)


def late_logits(
    hidden: Tensor, weight: Tensor, bias: Tensor | None, labelled: Tensor, linear: Callable[..., Tensor]
) -> Tensor | str:
    """Stands for `linear(hidden, weight, bias)`, of which the loss reads the rows `labelled`."""
    total, labelled = hidden.shape[:2].numel(), labelled.to(hidden.device)
    count = total - len(labelled)
    if 8 * count < total:
        return NEARLY_ALL
    # Unlike a second `nonzero`, this does not wait for a GPU.
    others = labelled.new_zeros(total).index_fill_(0, labelled, 1).argsort(stable=True)[:count]
    of_labelled = linear(hidden.flatten(0, 1).index_select(0, labelled), weight, bias)
    rows = _Rows(labelled, torch.Size((*hidden.shape[:2], len(weight))))
    logits: LateLogits = _WithoutValues.apply(hidden, weight, bias, without_values(of_labelled, rows.shape).detach)

    inputs = [hidden.detach().flatten(0, 1).index_select(0, others), weight, *([] if bias is None else [bias])]
    compute: Callable[[], Tensor]
    with torch.no_grad():
        # The weights may have changed or been sharded when the logits are read, so that takes a copy of them. It must
        # be smaller than what it saves: the other rows' logits, the loss's copy of them, and their gradient.
        if 3 * count >= weight.shape[1]:
            compute = functools.partial(F.linear, *(one.to(of_labelled.dtype, copy=True) for one in inputs))
        else:
            compute = F.linear(*inputs).detach
    logits.__class__ = LateLogits
    vars(logits).update(rows=rows, of_labelled=of_labelled, others=others, compute_others=compute)
    return logits


def _compute(logits: Any) -> None:
    if not isinstance(logits, LateLogits):
        return
    rows = logits.rows
    # The values belong to the forward, so nothing that is switched on where they are read may apply to them.
    with (
        temporarily_clear_interpreter_stack(),
        _disable_current_modes(),
        torch.inference_mode(False),
        torch.no_grad(),
        torch.autocast(rows.labelled.device.type, enabled=False),
    ):
        if isinstance(logits, UnmadeLogits):
            values = logits.compute_others()
        else:
            values = logits.of_labelled.new_empty(rows.shape)
            values.flatten(0, 1).index_copy_(0, rows.labelled, logits.of_labelled)
            values.flatten(0, 1).index_copy_(0, logits.others, logits.compute_others())
        vars(logits).clear()
        logits.__class__ = Tensor  # type: ignore[assignment]
        logits.data = values
    rows.are_all_computed = True


class _WithoutValues(Function):
    """A linear layer that has only its backward, which gets a gradient only if the logits have been read."""

    @staticmethod
    def forward(
        context: Any, hidden: Tensor, weight: Tensor, bias: Tensor | None, make: Callable[[], Tensor]
    ) -> Tensor:
        context.set_materialize_grads(False)
        context.save_for_backward(hidden, weight)
        return make()

    @staticmethod
    def backward(context: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        if gradient is None:
            return None, None, None, None
        hidden, weight = (one.to(gradient.dtype) for one in context.saved_tensors)
        rows, wanted = gradient.reshape(-1, len(weight)), context.needs_input_grad
        return (
            gradient @ weight if wanted[0] else None,
            rows.T @ hidden.flatten(0, 1) if wanted[1] else None,
            rows.sum(0) if wanted[2] else None,
            None,
        )


class _ForLoss(Function):
    """Sends the loss's gradient through the logits if the program has them, since it may watch or change that."""

    @staticmethod
    def forward(context: Any, of_labelled: Tensor, _logits: Tensor, rows: _Rows) -> Tensor:
        context.rows = rows
        return of_labelled.detach()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        rows = context.rows
        if not rows.are_all_computed:
            return gradient, None, None
        zeros = gradient.new_zeros(rows.shape[:2].numel(), rows.shape[2])
        return None, zeros.index_copy(0, rows.labelled, gradient).view(rows.shape), None


class _Losses(Function):
    """Does for the losses of unmade logits what `_ForLoss` does for the rows of late ones."""

    @staticmethod
    def forward(
        context: Any, losses: Tensor, _logits: Tensor, rows: _Rows, compute: Callable[[], Tensor], targets: Tensor
    ) -> Tensor:
        context.rows, context.compute, context.targets = rows, compute, targets
        return losses.clone()

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        if not context.rows.are_all_computed:
            return gradient, None, None, None, None
        with torch.enable_grad():
            logits = context.compute().requires_grad_()
            of_labelled = logits.flatten(0, 1).index_select(0, context.rows.labelled)
            losses = F.cross_entropy(of_labelled.float(), context.targets, reduction="none")
        return None, torch.autograd.grad(losses, logits, gradient)[0], None, None, None


def with_late_logits(output: Any) -> Any:
    """Has the model's output compute its logits before it hands them out.

    A tensor cannot notice every use of its memory, such as by `torch.tensor`, so a program never gets a LateLogits.
    """
    if not isinstance(output, OrderedDict):
        pytree.tree_map_(_compute, output)
    elif isinstance(OrderedDict.get(output, "logits"), LateLogits):
        output.__class__ = _late_output_class(type(output))
    return output


@functools.cache
def _late_output_class(plain: Any) -> Any:
    harmless = {*plain.__dataclass_fields__, "__class__", "get", "_replace_old_cache_name"} - {"logits"}

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def settle(output: Any) -> Any:
        _compute(OrderedDict.get(output, "logits"))
        object.__setattr__(output, "__class__", plain)
        return output

    def is_loss(output: Any, key: object) -> bool:
        return key in ("loss", 0) and OrderedDict.__contains__(output, "loss")

    def get(output: Any, key: object, default: Any = None) -> Any:
        return OrderedDict.get(settle(output) if key == "logits" else output, key, default)

    members = {
        "__getattribute__": lambda self, name: plain.__getattribute__(self if name in harmless else settle(self), name),
        "__getitem__": lambda self, key: self.loss if is_loss(self, key) else settle(self)[key],
        "get": get,
        "__module__": plain.__module__,
    }
    return type(plain)(plain.__name__, (plain,), members)
