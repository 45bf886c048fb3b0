"""Keeps the process alive until its decoupled saves are whole, and fails it if one is lost without anyone knowing."""

import atexit
import os
import sys
import threading

from drawbar import _C
from drawbar._errors import Error

_unreported: dict[_C.Checkpoint, int] = {}  # each with the process that is writing it


def watch(saved: _C.Checkpoint) -> None:
    _unreported[saved] = os.getpid()
    try:
        # Python waits for this thread also where it runs no exit handlers, as in multiprocessing's children.
        threading.Thread(target=_wait, args=[saved], name="drawbar checkpoint", daemon=False).start()
    except RuntimeError:  # the interpreter is already ending
        saved.wait()


def forget(saved: _C.Checkpoint) -> None:
    """From now on, it is up to the caller to report a failure."""
    _unreported.pop(saved, None)


def _wait(saved: _C.Checkpoint) -> None:
    try:
        saved.wait()
        forget(saved)
    except Error as error:
        _C.warn(str(error))


@atexit.register
def wait_at_exit() -> None:
    for saved in [saved for saved, process in list(_unreported.items()) if process == os.getpid()]:
        try:
            saved.wait()
        except Error as error:
            print(f"error: {error}", file=sys.stderr, flush=True)
            sys.stdout.flush()
            os._exit(1)  # an exit handler has no other way to set the status
