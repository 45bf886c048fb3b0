"""The engine's exceptions."""

import traceback
from types import TracebackType
from typing import NoReturn


class Error(RuntimeError):
    """The base of Drawbar's own errors."""

    __module__ = "drawbar"


class InputError(Error, ValueError, AssertionError):
    """A config, an argument or a file is wrong, and the message says how to fix it.

    It is an AssertionError too, since DeepSpeed checks its input with `assert` and its callers catch that.
    """

    __module__ = "drawbar"


class PeerError(Error):
    """Another rank ended or failed first; the cause lies there."""

    __module__ = "drawbar"


class NotSupportedError(Error, NotImplementedError):
    """DeepSpeed has this feature, and Drawbar does not."""


def refuse(feature: str, advice: str) -> NoReturn:
    raise NotSupportedError(f"Drawbar has no {feature}; {advice}")


def in_one_line(error: BaseException, trace: TracebackType | None = None) -> str:
    """An exception that is not Drawbar's gets its type, and the last line outside torch and Drawbar that it passed."""
    if isinstance(error, Error):
        return str(error)
    place = ""
    for frame, line in traceback.walk_tb(trace or error.__traceback__):
        if frame.f_globals.get("__name__", "").partition(".")[0] not in ("drawbar", "torch", "importlib", "pkgutil"):
            place = f" ({frame.f_code.co_filename}:{line})"
    return f"{type(error).__name__}: {error}{place}"
