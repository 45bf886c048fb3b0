"""Moves the tokens of a padded batch into one row and back, and runs a block on that row."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn

# A model hands this keyword on to its blocks. So activation checkpointing saves the packing with their other arguments.
KEYWORD = "drawbar_packing"

_running: ContextVar["Packing | None"] = ContextVar("packing", default=None)


class Packing:
    """The positions of one batch that the blocks compute."""

    def __init__(self, is_kept: Tensor, last_block: nn.Module | None) -> None:
        """The row is unpacked after `last_block`, or with None after every block."""
        self.shape, self.last_block = is_kept.shape, last_block
        self.positions = is_kept.flatten().nonzero().squeeze(1)
        self.key_ranges: dict[Tensor, Tensor | str] = {}  # attention's own form of each of the batch's masks

    def pack(self, padded: Tensor) -> Tensor:
        """Takes [batch or 1, time, ...], and returns [1, tokens, ...]."""
        return padded.expand(*self.shape, *padded.shape[2:]).flatten(0, 1).index_select(0, self.positions).unsqueeze(0)

    def unpack(self, row: Tensor) -> Tensor:
        """Takes [1, tokens, ...], and returns [batch, time, ...].

        The padding gets the first token's values. Zeros would make NaNs in a loss that normalizes before it masks.
        """
        filled = row.detach()[0, :1].expand(self.shape.numel(), *row.shape[2:])
        return filled.index_copy(0, self.positions, row.squeeze(0)).view(*self.shape, *row.shape[2:])

    def unpack_heads(self, row: Tensor) -> Tensor:
        """Like `unpack`, for [1, heads, tokens, width]."""
        return self.unpack(row.transpose(1, 2)).transpose(1, 2)

    def pack_ranges(self, ranges: Tensor) -> Tensor:
        """Takes each query's range of keys in its own row, and returns their ranges in the packed one."""
        batch, time = self.shape
        starts = torch.arange(0, batch * time, time, device=ranges.device)
        return torch.searchsorted(self.positions, self.pack(ranges + starts[:, None, None]))

    def run(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        token = _running.set(self)
        try:
            return function(*args, **kwargs)
        finally:
            _running.reset(token)


def running_packing() -> Packing | None:
    """Returns the packing of the block that is running, if it has one."""
    return None if torch.compiler.is_compiling() else _running.get()


def block_forward(block: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    packing = kwargs.pop(KEYWORD, None)
    if packing is None or not args:
        return type(block).forward(block, *args, **kwargs)
    row = packing.pack(args[0]) if args[0].shape[:2] == packing.shape else args[0]
    others = (_for_row(packing, "", value) for value in args[1:])
    options = {name: _for_row(packing, name, value) for name, value in kwargs.items()}
    with _recomputing_with(packing, block):
        output = packing.run(type(block).forward, block, row, *others, **options)
    if packing.last_block not in (None, block):
        return output
    return (packing.unpack(output[0]), *output[1:]) if isinstance(output, tuple) else packing.unpack(output)


def dropout_forward(layer: Any, /, input: Tensor) -> Any:
    """Draws the padded batch's random numbers, so that a seeded run is the same with and without the packing."""
    packing = running_packing() if layer.training and layer.p > 0 else None
    if packing is None or input.shape[:2] != (1, len(packing.positions)):
        return type(layer).forward(layer, input)
    return packing.pack(type(layer).forward(layer, packing.unpack(input)))


def _for_row(packing: Packing, name: str, argument: Any) -> Any:
    if name.startswith("position_embeddings") and argument is not None:
        return tuple(map(packing.pack, argument))
    return _PaddedCache(argument, packing) if is_cache(argument) else argument


def is_cache(value: object) -> bool:
    return hasattr(type(value), "get_seq_length")


class _PaddedCache:
    """Fills an empty cache of keys and values as the padded batch would, since the model returns it."""

    def __init__(self, cache: Any, packing: Packing) -> None:
        self._cache, self._packing = cache, packing

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        self._cache.update(self._packing.unpack_heads(keys), self._packing.unpack_heads(values), *args, **kwargs)
        return keys, values


@contextlib.contextmanager
def _recomputing_with(packing: Packing, block: nn.Module) -> Iterator[None]:
    """Recent releases of transformers checkpoint within the block's forward, so backward does not come through ours."""
    name = "_gradient_checkpointing_func"
    if (checkpoint := vars(block).get(name)) is None:
        yield
        return
    vars(block)[name] = lambda forward, *args, **kwargs: checkpoint(
        functools.partial(packing.run, forward), *args, **kwargs
    )
    try:
        yield
    finally:
        vars(block)[name] = checkpoint
