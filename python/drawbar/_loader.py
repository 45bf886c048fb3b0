"""Loads samples in the engine's order, through torch's DataLoader."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

from torch.utils.data import DataLoader

from drawbar import _C

PostProcess = Callable[[Any, dict[str, int]], Any]


class _Batches:
    def __init__(self, order: _C.SampleOrder) -> None:
        self.order = order
        self.used = 0  # workers fetch ahead of that

    def __iter__(self) -> Iterator[list[int]]:
        for fetched in itertools.count():
            if (indices := self.order.peek(fetched - self.used)) is None:
                return
            yield indices


class Loader:
    """This rank's micro-batches. A loop goes on where the last one, or the loaded checkpoint, has stopped."""

    def __init__(self, dataset: Any, order: _C.SampleOrder, **options: Any) -> None:
        """Engine.deepspeed_io makes one."""
        self.dataset = dataset
        self.post_process_func: PostProcess | None = None
        self._batches = _Batches(order)
        self._loader: DataLoader[Any] = DataLoader(dataset, batch_sampler=self._batches, **options)

    def __len__(self) -> int:
        return self._batches.order.pass_length()

    def __iter__(self) -> Iterator[Any]:
        self._batches.order.begin_pass()
        self._batches.used = 0
        for batch in self._loader:
            difficulties = self._batches.order.advance()
            self._batches.used += 1
            yield self.post_process_func(batch, difficulties) if self.post_process_func else batch
