"""Lets a loop use `.grad` as it can under DeepSpeed, although the engine holds the gradients."""

import contextlib
from collections.abc import Iterator

from torch import Tensor

from drawbar import _C
from drawbar._deepspeed.errors import UsageError


class ShownGradients:
    """At stage 0, a step's gradients are in `.grad` after its last backward, to be read or changed."""

    def __init__(self) -> None:
        self._shown: list[tuple[Tensor, Tensor, Tensor]] = []  # parameters, with their gradients and their `.grad`

    def __bool__(self) -> bool:
        return bool(self._shown)

    def show(self, engine: _C.Engine) -> None:
        self._shown = [(p, view, view.to(p)) for p, view in engine.gradient_views()]
        for parameter, _, shown in self._shown:
            parameter.grad = shown

    def hide(self) -> None:
        """The engine keeps the changes."""
        for parameter, view, shown in self._shown:
            if parameter.grad is None:
                view.zero_()
            elif parameter.grad is not shown or (shown is not view and shown._version > 0):
                view.copy_(parameter.grad.detach())
            parameter.grad = None
        self._shown = []


@contextlib.contextmanager
def requiring_gradients(names: dict[Tensor, str]) -> Iterator[None]:
    """For "ignore_unused_parameters": false."""
    unused = set(names)
    with contextlib.ExitStack() as hooks:
        for parameter in names:
            hooks.enter_context(parameter.register_post_accumulate_grad_hook(unused.discard))
        yield
    if unused:
        name = min(names[parameter] for parameter in unused)
        raise UsageError(f'the parameter "{name}" got no gradient; to allow that, remove "ignore_unused_parameters"')
