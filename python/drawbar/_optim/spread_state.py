"""`optimizer.state` for an optimizer that runs in Python, where each parameter's state is on one rank only."""

from collections import defaultdict
from collections.abc import Callable, Iterator, MutableMapping
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.utils import _pytree as pytree

from drawbar._parallel.distributed import from_all_ranks

# Any other question is for the state of the parameter with that number.
_KEYS = -1


class SpreadState(MutableMapping[Any, Any]):
    """Reads come from the owner. It gets its own tensors and the others get copies, so writes by all ranks are kept."""

    def __init__(self, own: defaultdict[Any, Any], ask: Callable[[int], None], wait: Callable[[], None]) -> None:
        """`wait` serves the ranks that still read the state, before it is changed."""
        self.own, self._ask, self._wait = own, ask, wait
        self._parameters: list[Tensor] = []
        self._numbers: dict[int, int] = {}
        self._elsewhere: set[Tensor] = set()
        self._answer: Any = None

    def follow(self, parameters: list[Tensor], elsewhere: set[Tensor]) -> None:
        """Learns the parameters, and those that other ranks own, whose state it moves there. All ranks call."""
        self._parameters, self._elsewhere = parameters, elsewhere
        self._numbers = {id(p): number for number, p in enumerate(parameters)}
        is_misplaced = [bool(self.own.get(p)) and p in elsewhere for p in parameters]
        for number, on_ranks in enumerate(zip(*from_all_ranks(is_misplaced), strict=True)):
            if any(on_ranks):
                self.answer(number)
                self._put(parameters[number], self._answer)

    def answer(self, question: int) -> None:
        """All ranks run this together."""
        if question == _KEYS:
            own = [self._numbers.get(id(key), (key,)) for key, value in self.own.items() if _is_set(value)]
            keys = dict.fromkeys(key for of_rank in from_all_ranks(own) for key in of_rank)
            numbers = sorted(key for key in keys if isinstance(key, int))
            self._answer = [*(self._parameters[n] for n in numbers), *(k[0] for k in keys if isinstance(k, tuple))]
            return
        parameter = self._parameters[question]
        # State that has not moved to its owner yet counts before the owner's lack of any.
        claims = from_all_ranks((bool(self.own.get(parameter)), parameter not in self._elsewhere))
        source = claims.index(max(claims))
        is_source = source == dist.get_rank()
        sent = [pytree.tree_map_only(Tensor, Tensor.cpu, self.own.get(parameter, {})) if is_source else None]
        dist.broadcast_object_list(sent, source)
        received = pytree.tree_map_only(Tensor, lambda x: x.to(parameter.device) if x.dim() else x, sent[0])
        # An optimizer may have a plain dict, in which a parameter has no entry before its first update.
        has_entry = parameter in self.own or isinstance(self.own, defaultdict)
        self._answer = self.own[parameter] if is_source and has_entry else received

    def __getitem__(self, key: Any) -> Any:
        return self._asked(self._numbers[id(key)]) if id(key) in self._numbers else self.own[key]

    def __contains__(self, key: object) -> bool:
        return bool(self[key]) if id(key) in self._numbers else key in self.own

    def __iter__(self) -> Iterator[Any]:
        return iter([key for key in self._asked(_KEYS) if id(key) in self._numbers or key in self.own])

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __setitem__(self, key: Any, value: Any) -> None:
        self._wait()
        self._put(key, value)

    def _put(self, key: Any, value: Any) -> None:
        if key not in self._elsewhere:
            self.own[key] = value
        else:
            self.own.pop(key, None)

    def __delitem__(self, key: Any) -> None:
        self._wait()
        self.own.pop(key, None)

    def __reduce__(self) -> Any:
        return defaultdict, (dict, dict(self))

    def get(self, key: Any, default: Any = None) -> Any:
        return (self[key] or default) if id(key) in self._numbers else self.own.get(key, default)

    def clear(self) -> None:
        self._wait()
        self.own.clear()

    def _asked(self, question: int) -> Any:
        self._ask(question)
        answer, self._answer = self._answer, None
        return answer


def _is_set(value: object) -> bool:
    return not isinstance(value, dict) or bool(value)
