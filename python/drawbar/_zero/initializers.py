"""Holds back in-place calls, such as `normal_`, on a parameter that zero.Init has sharded.

Perhaps only one rank makes such a call, so it cannot gather the parameter. It is recorded with its random state, and
made when the parameter is next gathered.
"""

import inspect
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from drawbar._parallel.distributed import random_states, set_random_states


class Call(NamedTuple):
    """A call of one of torch's functions, without the tensor that it acts on."""

    function: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    @staticmethod
    def of(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> "Call":
        return Call(function, tuple(args[1:]), {key: value for key, value in kwargs.items() if key != "tensor"})

    def has_tensors(self) -> bool:
        return any(isinstance(leaf, Tensor) for leaf in pytree.tree_leaves((self.args, self.kwargs)))

    def on(self, tensor: Tensor) -> Any:
        return self.function(tensor, *self.args, **self.kwargs)


class Initializer:
    def __init__(self, parameter: Tensor, views: tuple[Call, ...], call: Call) -> None:
        """`views` lead from the parameter to the tensor that `call` changes."""
        self._dtype, self._views, self._states = parameter.dtype, views, random_states()
        self._call = call._replace(kwargs=_with_own_generator(call.kwargs))
        # A trial draws the random numbers that the call would, and raises its errors now.
        trial = parameter.new_empty(parameter.shape)
        layout = trial.data_ptr(), trial.shape, trial.stride()
        self._run(call, trial)
        self.changes_only_values = layout == (trial.data_ptr(), trial.shape, trial.stride())

    def apply(self, values: Tensor) -> Tensor:
        present = random_states()
        set_random_states(self._states)
        try:
            return self._run(self._call._replace(kwargs=_with_own_generator(self._call.kwargs)), values.to(self._dtype))
        finally:
            set_random_states(present)

    @torch.no_grad()
    def _run(self, call: Call, values: Tensor) -> Tensor:
        view = values
        for step in self._views:
            view = step.on(view)
        call.on(view)
        return values


def _with_own_generator(kwargs: dict[str, Any]) -> dict[str, Any]:
    return {key: one.clone_state() if isinstance(one, torch.Generator) else one for key, one in kwargs.items()}


def is_for_missing_weights() -> bool:
    """True while from_pretrained initializes the weights that its file lacks.

    It has gathered those. Its models may initialize the loaded ones too, and count on DeepSpeed to ignore that.
    """
    frame = inspect.currentframe()
    while frame is not None and frame.f_code.co_name != "_initialize_missing_keys":
        frame = frame.f_back
    return frame is not None
