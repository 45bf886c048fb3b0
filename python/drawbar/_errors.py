"""The engine's exceptions."""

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
