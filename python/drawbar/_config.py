"""Hands a config to the engine, which alone reads and checks it."""

import json
import math
import os
from collections.abc import Mapping
from typing import Any

import torch

from drawbar import _C
from drawbar._errors import InputError

TYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}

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


def value_at(config: _C.Config, key_path: str) -> Any:
    return json.loads(config.json(key_path))


def named_type(config: _C.Config) -> torch.dtype:
    """Returns the precision's type, also of a config that still holds "auto"."""
    for block, name in ("fp16", "fp16"), ("bf16", "bf16"), ("bfloat16", "bf16"):
        if str(value_at(config, f"{block}.enabled")).lower() in ("true", "1"):
            return TYPES[name]
    if value_at(config, "precision.params.fp32_weights"):
        return torch.float32
    return TYPES.get(value_at(config, "precision.type"), torch.float32)


def _plain(value: Any) -> Any:
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if isinstance(value, Mapping):
        return dict(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    raise TypeError(f"it holds a {type(value).__name__}")
