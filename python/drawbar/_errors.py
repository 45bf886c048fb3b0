"""The engine's exceptions."""


class Error(RuntimeError):
    """The base of Drawbar's own errors."""

    __module__ = "drawbar"


class InputError(Error, ValueError):
    """A config, an argument or a file is wrong, and the message says how to fix it."""

    __module__ = "drawbar"


class PeerError(Error):
    """Another rank ended or failed first; the cause lies there."""

    __module__ = "drawbar"
