"""Loads a rank's micro-batches, through torch's DataLoader."""

import dataclasses
import functools
import os
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from drawbar import _C
from drawbar._config.resolved import DeepSpeedConfig
from drawbar._data.orders import TrainingOrder, evaluation_order
from drawbar._errors import InputError
from drawbar._stop_signals import leave_stop_signals_to

PostProcess = Callable[[Any, Any], Any]
Collate = Callable[[list[Any]], Any]

# An earlier release kept the number of the loader's finished epochs in the client state, under this key.
STORED_EPOCH = "drawbar.epoch"


class Difficulties(dict[str, int]):
    """Maps each curriculum's name to its difficulty. DeepSpeed's users find the same under "current_difficulties"."""

    def __missing__(self, key: str) -> dict[str, int]:
        if key != "current_difficulties":
            raise KeyError(key)
        return dict(self)


@dataclasses.dataclass
class Activity:
    """Counts what an engine has done, so that its loaders can tell a batch that was used from one that was skipped."""

    loads: int = 0  # of checkpoints
    runs: int = 0  # forward or backward


class Loader:
    """This rank's micro-batches. A loop over the training data goes on where the last one, or a checkpoint, stopped."""

    def __init__(self, dataset: Any, data_sampler: Any, batch_size: int, activity: Activity, **options: Any) -> None:
        """Engine.deepspeed_io makes one. The `options` are those of torch's DataLoader."""
        self.dataset, self.data_sampler, self.batch_size = dataset, data_sampler, batch_size
        self.num_local_io_workers: int = options.pop("num_workers")
        self.post_process_func: PostProcess | None = None
        self._options = options if "batch_sampler" in options else options | {"batch_size": batch_size}
        self._activity = activity
        self._seen_loads = self._skippable_epochs = 0
        self._runs_at_resume: int | None = None
        # While a pass has not reached its end, this has the engine's runs, the epoch and the place at its start.
        self._unfinished: tuple[int, int, int] | None = None
        self._pass: Iterator[Any] | None = None

    def __len__(self) -> int:
        return len(self._torch_loader())

    def __iter__(self) -> Iterator[Any]:
        self._pass = None
        return self._one_pass()

    def __next__(self) -> Any:
        self._pass = self._pass or self._one_pass()
        return next(self._pass)

    def _one_pass(self) -> Iterator[Any]:
        if not isinstance(self.data_sampler, TrainingOrder) or not self.data_sampler.has_epochs:
            yield from self._batches()
            return
        order, runs = self.data_sampler.native, self._activity.runs
        if self._seen_loads != self._activity.loads:
            self._seen_loads, self._runs_at_resume = self._activity.loads, runs
            self._skippable_epochs = order.place()[0]
        # A loop that has only looked at some batches, as `next(iter(loader))` does, has not used them up.
        elif self._unfinished and self._unfinished[:2] == (runs, order.place()[0]):
            order.seek(*self._unfinished[1:])
        self._unfinished = (runs, *order.place())
        yield from self._resumed_batches(order) if self._is_skipping() else self._batches()
        self._unfinished = None

    def _resumed_batches(self, order: _C.SampleOrder) -> Iterator[Any]:
        """DeepSpeed's loader starts again after a resume, so its users skip the batches that they have done.

        A loop that does so must not lose as many again. It is known by drawing them without running the engine. Those
        draws then count from the start of the epoch, and whole passes of them stand for the earlier epochs.
        """
        (epoch, done), drawn = order.place(), 0
        for drawn, batch in enumerate(self._batches(), 1):
            yield batch
            if drawn == done and self._is_skipping():
                break
        if done > 0 and self._is_skipping():
            order.seek(epoch, drawn)
            yield from self._batches()
        if self._skippable_epochs > 0 and self._is_skipping():
            self._skippable_epochs -= 1
            order.seek(epoch, 0)

    def _is_skipping(self) -> bool:
        return self._activity.runs == self._runs_at_resume

    def _batches(self) -> Iterator[Any]:
        order = self.data_sampler if isinstance(self.data_sampler, TrainingOrder) else None
        if order is not None:
            order.begin_pass()
        for batch in self._torch_loader():
            difficulties = Difficulties(order.hand_out() if order is not None else {})
            yield self.post_process_func(batch, difficulties) if self.post_process_func else batch
        if isinstance(self.data_sampler, DistributedSampler):
            self.data_sampler.set_epoch(self.data_sampler.epoch + 1)

    def _torch_loader(self) -> DataLoader[Any]:
        start = functools.partial(leave_stop_signals_to, os.getpid())
        return DataLoader(self.dataset, num_workers=self.num_local_io_workers, worker_init_fn=start, **self._options)


class Loaders:
    """Makes an engine's loaders."""

    def __init__(
        self,
        config: DeepSpeedConfig,
        layout: _C.ModelParallel,
        collate_fn: Collate | None,
        device: torch.device,
        runs_in_step: bool,
    ) -> None:
        self._config, self._layout, self._collate_fn = config, layout, collate_fn
        self._can_pin, self._runs_in_step = device.type != "cpu", runs_in_step
        self._names: weakref.WeakKeyDictionary[Loader, str] = weakref.WeakKeyDictionary()
        self.activity = Activity()

    def make(
        self,
        engine: _C.Engine,
        dataset: Any,
        batch_size: int | None,
        route: str,
        sampler: Any,
        shuffle: bool | None,
        seed: int,
        collate_fn: Collate | None,
        pin_memory: bool,
        workers: int,
    ) -> Loader:
        # With the global generator, each new loop would move the model's random numbers, and a resume would differ.
        generator = torch.Generator().manual_seed(seed + _C.rank() + _C.world_size() * engine.steps())
        options: dict[str, Any] = {"generator": generator, "num_workers": workers}
        options |= {"collate_fn": collate_fn or self._collate_fn, "pin_memory": pin_memory and self._can_pin}
        size, trains = batch_size or engine.micro_batch_size(), route == "train"
        shuffles = trains if shuffle is None else shuffle
        is_stream = isinstance(dataset, IterableDataset)
        if not is_stream and not hasattr(dataset, "__len__"):
            raise InputError("the engine's loader needs a dataset with a length and indices, or an IterableDataset")

        if sampler is None and not is_stream and not trains:
            batches = evaluation_order(len(dataset), size, self._layout, seed if shuffles else None, self._runs_in_step)
            if self._layout.data_size() > 1:
                _C.note(f'each rank gets its own share of the data on the route "{route}", so all-reduce the metrics')
            return Loader(dataset, batches, size, self.activity, batch_sampler=batches, **options)
        if sampler is None and not is_stream and size == engine.micro_batch_size():
            name = self._name_for(dataset)
            native = engine.sample_order(len(dataset), shuffles, seed, name, True)
            order = TrainingOrder(native, has_epochs=not self._config.get("data_efficiency.enabled"))
            self._names[loader := Loader(dataset, order, size, self.activity, batch_sampler=order, **options)] = name
            return loader
        if sampler is None and not is_stream:
            sampler = DistributedSampler(dataset, self._layout.data_size(), self._layout.data_rank(), shuffles, seed)
        drop_last = self._config.dataloader_drop_last
        return Loader(dataset, sampler, size, self.activity, sampler=sampler, drop_last=drop_last, **options)

    def resume(self, loader: Loader | None, client_state: dict[str, Any], micro_steps: int, keeps_place: bool) -> None:
        """Follows a checkpoint that the C++ engine has just loaded."""
        epoch = client_state.pop(STORED_EPOCH, None)
        if keeps_place:
            return
        self.activity.loads += 1
        order = None if loader is None else loader.data_sampler
        if epoch is not None and isinstance(order, TrainingOrder) and order.has_epochs:
            # The place within that epoch follows from the steps, unless they have also had other data.
            done = micro_steps - epoch * len(order)
            order.native.seek(epoch, done if 0 <= done <= len(order) else 0)

    def skip(self, loader: Loader | None, micro_steps: int) -> None:
        """Goes to where that many micro-batches have led, after a checkpoint that has no place of its own."""
        if not isinstance(order := None if loader is None else loader.data_sampler, TrainingOrder):
            return
        if order.has_epochs:
            order.native.seek(*divmod(micro_steps, len(order)))
        else:
            _C.warn("the checkpoint does not say which samples the curriculum has drawn, so its sampler starts anew")

    def _name_for(self, dataset: Any) -> str:
        """The engine keeps one position for each name and length, so another dataset of that length needs a name."""
        rivals = {name: one.dataset for one, name in self._names.items() if len(one.dataset) == len(dataset)}
        names = ("", *map(str, range(2, len(rivals) + 2)))
        return next(name for name in names if rivals.get(name, dataset) is dataset)
