"""Attention over a sequence whose pieces are on several ranks: each computes some heads, for all tokens."""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from drawbar import _C
from drawbar._mesh.exchange import PIECES


@dataclass(eq=False)
class Pieces:
    """How one batch is cut."""

    axis: _C.Axis
    lengths: list[int]
    position_ids: Tensor | None = None  # of the whole, by which flash attention finds packed sequences
    attentions: int = 0  # how many have run

    def is_whole(self, value: object) -> bool:
        return isinstance(value, Tensor) and value.dim() >= 2 and value.shape[1] == sum(self.lengths)

    def cut(self, whole: Tensor) -> Tensor:
        return whole.narrow(1, sum(self.lengths[: self.axis.rank]), self.lengths[self.axis.rank])

    def join(self, piece: Tensor) -> Tensor:
        return self.axis.gather(piece, 1, self.lengths)


def intercept_attention() -> bool:
    """Puts the exchanges around whichever attention a model looks up. A call without pieces passes through.

    Returns false if transformers has no such lookup.
    """
    from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

    lookup = getattr(ALL_ATTENTION_FUNCTIONS, "get_interface", None)
    if lookup and getattr(lookup, "func", None) is not _look_up:
        vars(ALL_ATTENTION_FUNCTIONS)["get_interface"] = functools.partial(_look_up, lookup)
    return lookup is not None


def _look_up(lookup: Callable[..., Any], *args: Any, **kwargs: Any) -> Callable[..., Any]:
    return functools.partial(_attend, lookup(*args, **kwargs))


def _attend(attention: Callable[..., Any], module: nn.Module, /, *args: Any, **options: Any) -> Any:
    """Takes [batch, heads, time, width], and returns [batch, time, heads, width]."""
    if (pieces := options.pop(PIECES, None)) is None:
        return attention(module, *args, **options)
    pieces.attentions += 1
    axis, (query, key, value, *others) = pieces.axis, args
    # With fewer heads of keys than ranks, several ranks get the same one.
    if (repeats := axis.size // math.gcd(key.shape[1], axis.size)) > 1:
        key, value = key.repeat_interleave(repeats, 1), value.repeat_interleave(repeats, 1)
    heads = [axis.to_heads(one.transpose(1, 2), pieces.lengths).transpose(1, 2) for one in (query, key, value)]

    def of_own_heads(given: Any) -> Any:
        """A mask or a bias may have a head for each of the query's, and so have the sinks."""
        dim = {1: 0, 4: 1}.get(given.dim()) if isinstance(given, Tensor) and given.is_floating_point() else None
        return given if dim is None or given.shape[dim] != query.shape[1] else given.chunk(axis.size, dim)[axis.rank]

    options = {name: of_own_heads(given) for name, given in options.items()}
    options |= {"position_ids": pieces.position_ids} if "position_ids" in options else {}
    own = {
        "num_key_value_groups": query.shape[1] // key.shape[1],
        "sinks": of_own_heads(getattr(module, "sinks", None)),
    }
    with _attributes(module, {name: given for name, given in own.items() if hasattr(module, name)}):
        output = attention(module, *heads, *map(of_own_heads, others), **options)[0]
    return axis.to_tokens(output, pieces.lengths).contiguous(), None


@contextlib.contextmanager
def _attributes(module: nn.Module, values: dict[str, Any]) -> Iterator[None]:
    """transformers' attention functions read these from the module."""
    before = {name: vars(module)[name] for name in values.keys() & vars(module).keys()}
    vars(module).update(values)
    try:
        yield
    finally:
        for name in values:
            del vars(module)[name]
        vars(module).update(before)
