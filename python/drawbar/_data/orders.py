"""The orders in which a loader reads a dataset. Each is a batch sampler for torch's DataLoader."""

import itertools
import math
from collections.abc import Iterator

import torch

from drawbar import _C
from drawbar._errors import InputError


class TrainingOrder:
    """The engine's own order, whose position a checkpoint keeps."""

    def __init__(self, native: _C.SampleOrder, has_epochs: bool) -> None:
        self.native = native
        self.has_epochs = has_epochs  # a curriculum that picks the samples has none
        self._handed_out = 0  # in this pass; workers fetch ahead of that

    def __len__(self) -> int:
        return self.native.pass_length()

    def __iter__(self) -> Iterator[list[int]]:
        for fetched in itertools.count():
            if (indices := self.native.peek(fetched - self._handed_out)) is None:
                return
            yield indices

    def begin_pass(self) -> None:
        self.native.begin_pass()
        self._handed_out = 0

    def hand_out(self) -> dict[str, int]:
        """Marks the next micro-batch as used, and returns the curricula's difficulties for it."""
        self._handed_out += 1
        return self.native.advance()

    @property
    def epoch(self) -> int:
        return self.native.place()[0]

    def set_epoch(self, epoch: int) -> None:
        """Goes to the start of that epoch, unless the order is within it already, as it is after a resume."""
        if self.has_epochs and epoch != self.epoch:
            self.native.seek(epoch, 0)


def evaluation_order(
    samples: int, batch_size: int, layout: _C.ModelParallel, seed: int | None, needs_equal_counts: bool
) -> list[list[int]]:
    """Returns this rank's batches, such that each sample is in one batch of one rank. A `seed` shuffles them.

    With ZeRO-3 or spread experts all ranks must run equally many forwards, so there a batch may get one sample more.
    """
    ranks = layout.data_size()
    if needs_equal_counts and samples < ranks:
        raise InputError(
            f"with ZeRO-3 or spread experts, each of the {ranks} ranks needs a sample to evaluate, "
            f"but there are {samples}"
        )
    generator = torch.Generator().manual_seed(seed or 0)
    order = torch.arange(samples) if seed is None else torch.randperm(samples, generator=generator)
    own = order[layout.data_rank() :: ranks]
    count = min(math.ceil(samples / ranks / batch_size), samples // ranks if needs_equal_counts else len(own))
    return [batch.tolist() for batch in own.tensor_split(count)] if count else []
