"""Lets a job save when it is told to stop. Launchers send that signal to a rank's data workers too."""

import functools
import os

from torch.utils.data._utils import signal_handling

from drawbar import _C

_set_handlers_of_torch = vars(signal_handling)["_set_worker_signal_handlers"]


def catch_stop_signals() -> None:
    """From now on, SIGTERM, SIGHUP and Ctrl-C only set `Engine.stop_signal`, so that the program can save."""
    _C.catch_stop_signals()
    # Each worker that any DataLoader forks calls this first.
    vars(signal_handling)["_set_worker_signal_handlers"] = functools.partial(_set_worker_handlers, os.getpid())


def leave_stop_signals_to(rank_process: int, _worker: int = 0) -> None:
    """Keeps a worker alive for as long as its rank needs it, since a DataLoader fails when a worker dies."""
    _C.leave_stop_signals_to(rank_process)


def _set_worker_handlers(rank_process: int) -> None:
    _set_handlers_of_torch()
    leave_stop_signals_to(rank_process)
