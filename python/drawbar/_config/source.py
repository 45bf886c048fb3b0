"""Hands a config to the C++ library, which alone reads and checks it."""

import json
import os
from collections.abc import Mapping
from typing import Any

from drawbar import _C
from drawbar._errors import InputError

ConfigSource = str | os.PathLike[str] | Mapping[str, Any]


def to_json(value: Any, name: str = "config") -> str:
    try:
        return json.dumps(value, default=_plain, indent=1)
    except (TypeError, ValueError) as error:
        raise InputError(f"{name}: {error}; use numbers, strings, lists and dicts") from None


def read_config(source: ConfigSource | _C.Config) -> _C.Config:
    # A program may hand back the resolved config of an earlier engine.
    given = getattr(source, "_param_dict", source)
    if isinstance(given, _C.Config):
        return given
    return _C.Config.parse(to_json(given), "config") if isinstance(given, Mapping) else _C.Config.load(os.fspath(given))


def _plain(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"it holds a {type(value).__name__}")
