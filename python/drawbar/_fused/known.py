"""Checks that another library's code is a known release and unpatched, so that the fused forms still equal it."""

import re
import sys
from types import BuiltinFunctionType, FunctionType
from typing import Any

import torch
from torch.autograd import forward_ad

# The first and last minor releases whose code has been compared with the fused forms.
RELEASES = {"transformers": ((4, 57), (5, 27)), "trl": ((1, 20), (1, 21)), "bitsandbytes": ((0, 48), (0, 51))}

PATCHED = "patched by other code"


def unknown_release(package: str) -> str:
    """Names the imported release of the package if it is not a known one. The result is empty otherwise."""
    version = getattr(sys.modules.get(package), "__version__", "")
    first, last = RELEASES[package]
    parts = re.fullmatch(r"(\d+)\.(\d+)\.\d+", version)
    return "" if parts and first <= (int(parts[1]), int(parts[2])) <= last else f"{package} {version} is not known"


def is_original(function: object, module: str, name: str) -> bool:
    """True if the function is the one that the module defines under this name.

    functools.wraps copies a function's names, so only the file of its code shows a patch.
    """
    if isinstance(function, BuiltinFunctionType):
        return function.__name__ == name
    if not isinstance(function, FunctionType):
        return False
    return function.__qualname__ == name and function.__code__.co_filename == sys.modules[module].__file__


def is_unpatched(module: str, name: str) -> bool:
    """True if nothing has replaced the module's function of this name."""
    return is_original(getattr(sys.modules[module], name), module, name)


def module_of(function: object) -> str:
    """Names the module that has the function's code. Its `__module__` may be a copy that functools.wraps has made."""
    return str(getattr(function, "__globals__", {}).get("__name__", ""))


def has_original_forward(kind: Any) -> bool:
    """True if the class's forward, and each decorator on it, is code of its own package, torch or `kernels`."""
    packages = {kind.__module__.partition(".")[0], "torch", "kernels"}
    function = kind.forward
    while function is not None:
        if module_of(function).partition(".")[0] not in packages:
            return False
        function = getattr(function, "__wrapped__", None)
    return True


def is_torch_transforming() -> bool:
    """True under torch.func, forward-mode derivatives and torch.jit.trace."""
    return torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0 or torch._C._is_tracing()
