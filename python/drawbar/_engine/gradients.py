"""Lets a loop use `.grad` as it can under DeepSpeed, although the engine holds the gradients."""

import contextlib
from collections.abc import Iterator

from torch import Tensor

from drawbar import _C


class ShownGradients:
    """At stage 0, a step's gradients are in `.grad` after its last backward, to be read or changed."""

    def __init__(self, is_on: bool) -> None:
        self._is_on = is_on
        self._shown: list[tuple[Tensor, Tensor, Tensor]] = []  # parameters, with their gradients and their `.grad`

    def show(self, engine: _C.Engine) -> None:
        if self._is_on and engine.is_accumulation_boundary():
            self._shown = [(p, view, view.to(p)) for p, view in engine.gradient_views()]
        for parameter, _, shown in self._shown:
            parameter.grad = shown

    def hide(self) -> None:
        """Empties `.grad`, and gives the engine what the program has changed there."""
        for parameter, view, shown in self._shown:
            if parameter.grad is None:
                view.zero_()
            elif parameter.grad is not shown or (shown is not view and shown._version > 0):
                view.copy_(parameter.grad.detach())
            parameter.grad = None
        self._shown = []

    @contextlib.contextmanager
    def hidden(self, engine: _C.Engine) -> Iterator[None]:
        """Within this, the engine has all gradients. If they were in `.grad`, they come back there."""
        were_shown = bool(self._shown)
        self.hide()
        yield
        if were_shown:
            self.show(engine)
