"""The config's "data_types.keep_in_fp32_modules": the tensors that stay in fp32 in a 16-bit run."""

import fnmatch

import torch
from torch import Tensor, nn

from drawbar import _C
from drawbar._config import value_at


def kept_in_fp32(model: nn.Module, config: _C.Config | None, dtype: torch.dtype | None) -> set[Tensor]:
    """Returns the parameters and buffers that the config names, or else that the model's own lists name."""
    if dtype not in (torch.bfloat16, torch.float16):
        return set()
    patterns = value_at(config, "data_types.keep_in_fp32_modules") if config else None
    if isinstance(patterns, list):
        return _matching(model, patterns)
    # transformers' first list guards against fp16's small range, and its second against rounding.
    lists = ["_keep_in_fp32_modules"] * (dtype == torch.float16) + ["_keep_in_fp32_modules_strict"]
    return {
        tensor
        for module in model.modules()
        for name in lists
        for tensor in _matching(module, list(getattr(module, name, None) or ()))
    }


def _matching(module: nn.Module, patterns: list[str]) -> set[Tensor]:
    """A pattern may match anywhere in a name, as in transformers."""
    named = (*module.named_parameters(), *module.named_buffers()) if patterns else ()
    return {
        tensor
        for name, tensor in named
        if any(fnmatch.fnmatchcase(name, f"*{pattern}*") for pattern in patterns) and tensor.is_floating_point()
    }
