"""Errors of the types that DeepSpeed's callers catch, and the names of what Drawbar lacks."""

from typing import Any, NoReturn

from drawbar._errors import Error, InputError


class UsageError(InputError, AssertionError):
    """DeepSpeed checks its input with `assert`."""


class NotSupportedError(Error, NotImplementedError):
    """DeepSpeed has this, and Drawbar does not."""


def refuse(feature: str, advice: str) -> NoReturn:
    raise NotSupportedError(f"Drawbar has no {feature}; {advice}")


def lacking(name: str, feature: str, advice: str = "run this job without `drawbar as-deepspeed`") -> type:
    """A class or function that can be imported, subclassed and named in isinstance, but not called."""

    def call(*_: Any, **__: Any) -> NoReturn:
        refuse(f"{feature} ({name})", advice)

    return type(name, (), {"__new__": call})
