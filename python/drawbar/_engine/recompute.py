"""Applies "activation_checkpointing.enabled": a unit saves only its inputs, and runs again in backward."""

import contextlib
import copy
import functools
import types
from collections import UserDict
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree
from torch.utils.checkpoint import checkpoint

from drawbar._fused.site import is_checkpointing
from drawbar._zero.units import choose_units, has_forward, instance_forward

# A buffer up to this size is copied before each forward. A larger one is taken to be a constant, such as a mask.
_MOST_COPIED_ELEMENTS = 1 << 16
_OWN_FORWARD = "_drawbar_recomputes"

Buffers = list[tuple[dict[str, Tensor | None], str, Tensor]]  # each with the dict and the key that it is under


def set_recomputing(model: nn.Module) -> None:
    """Wraps the units' forwards. A model without any, such as one with no list of blocks, has its children wrapped."""
    for parts in choose_units(model), filter(has_forward, model.children()):
        # A single lookup or matmul saves no more than its input anyway.
        blocks = [part for part in parts if type(part) not in (nn.Embedding, nn.Linear) and list(part.parameters())]
        for block in blocks:
            vars(block)["forward"] = types.MethodType(_recomputing_forward(block), block)
        if blocks:
            return


def stop_recomputing(model: nn.Module) -> None:
    """Removes what an earlier engine has wrapped."""
    for module in model.modules():
        if (own_forward := getattr(vars(module).get("forward"), _OWN_FORWARD, None)) is not None:
            vars(module)["forward"] = types.MethodType(own_forward, module)
            if own_forward is _class_forward:
                del vars(module)["forward"]


def _class_forward(module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    return type(module).forward(module, *args, **kwargs)


def _recomputing_forward(module: nn.Module) -> Callable[..., Any]:
    own_forward, run_twice = instance_forward(module) or _class_forward, torch.compiler.disable(_run_twice)

    @functools.wraps(type(module).forward)
    def forward(called: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        # transformers' layers have this switch.
        if not torch.is_grad_enabled() or (called.training and getattr(called, "gradient_checkpointing", False)):
            return own_forward(called, *args, **kwargs)
        if torch.compiler.is_compiling() and not _may_change_state(called, (*args, *kwargs.values())):
            return checkpoint(lambda: own_forward(called, *args, **kwargs), use_reentrant=False)
        return run_twice(own_forward, called, args, kwargs)

    forward.__name__ = "forward"
    vars(forward)[_OWN_FORWARD] = own_forward
    return forward


def _is_within_checkpoint() -> bool:
    """True if the model checkpoints this call already. A reentrant checkpoint has gradients on only during backward."""
    return torch._C._current_graph_task_id() != -1 or is_checkpointing()


def _may_change_state(module: nn.Module, arguments: tuple[Any, ...]) -> bool:
    """Where torch.compile gives up on a checkpoint, it runs it uncompiled, which would make such changes twice."""
    return len(list(module.buffers())) > 0 or any(
        isinstance(one, (list, dict)) or _holds_state(one) for one in arguments
    )


def _run_twice(forward: Callable[..., Any], module: nn.Module, args: Any, kwargs: dict[str, Any]) -> Any:
    """The second run starts from the arguments and buffers that the first has found, and changes only copies."""
    if _is_within_checkpoint():
        return forward(module, *args, **kwargs)
    pending, found = [(args, kwargs)], _snapshot((args, kwargs))
    buffers = [
        (owner._buffers, key, buffer.detach().clone() if buffer.numel() <= _MOST_COPIED_ELEMENTS else buffer)
        for owner in module.modules()
        for key, buffer in owner._buffers.items()
        if buffer is not None and not buffer.requires_grad
    ]

    def run(*_: Tensor) -> Any:
        with contextlib.nullcontext() if pending else _copies_in_place(buffers):
            own_args, own_kwargs = pending.pop() if pending else _snapshot(found)
            return forward(module, *own_args, **own_kwargs)

    # From these tensors torch learns whose random state to replay, and that none has been overwritten since.
    tensors = [leaf for leaf in pytree.tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
    return checkpoint(run, *tensors, use_reentrant=False)


@contextlib.contextmanager
def _copies_in_place(buffers: Buffers) -> Iterator[None]:
    present = [(registry, key, registry[key]) for registry, key, _ in buffers]
    for registry, key, buffer in buffers:
        registry[key] = buffer.clone()
    try:
        yield
    finally:
        for registry, key, own in present:
            registry[key] = own


def _snapshot(value: Any) -> Any:
    """Copies what a block may append to, such as transformers' cache of keys and values. Tensors are shared."""
    if type(value) in (list, tuple):
        return type(value)(map(_snapshot, value))
    if type(value) is dict:
        return {key: _snapshot(one) for key, one in value.items()}
    if isinstance(value, nn.Module | Tensor) or not hasattr(value, "__dict__") or not _holds_state(value):
        return value
    twin = copy.copy(value)
    vars(twin).update(_snapshot(vars(value)))
    return twin


def _holds_state(value: object) -> bool:
    return any("Cache" in base.__name__ for base in type(value).__mro__) or isinstance(value, UserDict)
