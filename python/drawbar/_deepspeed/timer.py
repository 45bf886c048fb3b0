"""deepspeed.utils.timer: stopwatches that wait for the device, in milliseconds."""

import statistics
import time
from collections.abc import Iterable

from drawbar._deepspeed.accelerator import get_accelerator
from drawbar._deepspeed.utils import log_dist
from drawbar._errors import InputError


def _now() -> float:
    get_accelerator().synchronize()
    return 1e3 * time.perf_counter()


class SynchronizedWallClockTimer:
    class Timer:
        def __init__(self, name: str) -> None:
            self.name_ = name
            self.reset()

        def reset(self) -> None:
            self.started_ = False
            self._intervals: list[float] = []

        def start(self) -> None:
            if self.started_:
                raise InputError(f'the timer "{self.name_}" is running already; stop it first')
            self.started_, self._start = True, _now()

        def stop(self, reset: bool = False, record: bool = False) -> None:
            if not self.started_:
                raise InputError(f'the timer "{self.name_}" is not running; start it first')
            self.started_ = False
            self._intervals.append(_now() - self._start)

        def elapsed(self, reset: bool = True) -> float:
            """Returns the length of the latest interval. This and the next two stop a running timer."""
            return sum(self._read(reset)[-1:])

        def elapsed_total(self, reset: bool = True) -> float:
            return sum(self._read(reset))

        def mean(self) -> float:
            return statistics.fmean(self._read(False) or [0])

        def _read(self, resets: bool) -> list[float]:
            if self.started_:
                self.stop()
            intervals = self._intervals
            if resets:
                self.reset()
            return intervals

    def __init__(self) -> None:
        self.timers: dict[str, SynchronizedWallClockTimer.Timer] = {}

    def __call__(self, name: str) -> Timer:
        return self.timers.setdefault(name, self.Timer(name))

    def get_timers(self) -> dict[str, Timer]:
        return self.timers

    def log(
        self,
        names: Iterable[str],
        normalizer: float = 1.0,
        reset: bool = True,
        memory_breakdown: bool = False,
        ranks: Iterable[int] | None = None,
    ) -> None:
        known = (name for name in names if name in self.timers)
        times = (f"{name}: {self.timers[name].elapsed_total(reset) / normalizer:.2f}" for name in known)
        log_dist(" | ".join(["time (ms)", *times]), ranks or [0])
