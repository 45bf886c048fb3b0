"""Hands a config to the engine, which alone reads and checks it."""

import json
import math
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


def read_config(source: ConfigSource) -> _C.Config:
    if not isinstance(source, Mapping):
        return _C.Config.load(os.fspath(source))
    # transformers writes "never" in this way.
    never = {"steps_per_print": None} if source.get("steps_per_print") == math.inf else {}
    return _C.Config.parse(to_json({**source, **never}), "config")


def has_fused_layers(config: _C.Config) -> bool:
    return json.loads(config.json("fused_layers")) in (True, "true")


def _plain(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"it holds a {type(value).__name__}")
