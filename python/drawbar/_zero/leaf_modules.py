"""DeepSpeed's ways to name the modules that ZeRO-3 gathers whole."""

from collections.abc import Iterable
from typing import Any

from torch import nn

from drawbar._errors import InputError
from drawbar._zero.units import LEAF_MARK


def z3_leaf_module(model: nn.Module) -> bool:
    return bool(vars(model).get(LEAF_MARK))


def set_z3_leaf_module(model: nn.Module, flag: bool) -> None:
    setattr(model, LEAF_MARK, flag)


def get_z3_leaf_modules(model: nn.Module) -> list[nn.Module]:
    return list(filter(z3_leaf_module, model.modules()))


def set_z3_leaf_modules(
    model: nn.Module, leaf_module_classes: Iterable[type | str], raise_if_not_found: bool = True, flag: bool = True
) -> list[nn.Module]:
    """Has each module of these classes all-gathered whole, so that ranks may take different paths within it."""
    wanted = set(leaf_module_classes)
    found = [module for module in model.modules() if wanted & _names_of(type(module))]
    return _mark(found, [] if found else list(wanted), flag, raise_if_not_found)[0]


def unset_z3_leaf_modules(
    model: nn.Module, leaf_module_classes: Iterable[type | str], raise_if_not_found: bool = True
) -> list[nn.Module]:
    return set_z3_leaf_modules(model, leaf_module_classes, raise_if_not_found, flag=False)


def set_z3_leaf_modules_by_name(
    model: nn.Module, module_names: list[str], flag: bool = True, raise_if_not_found: bool = True
) -> tuple[list[nn.Module], list[str]]:
    modules = dict(model.named_modules())
    found = [modules[name] for name in module_names if name in modules]
    return _mark(found, [name for name in module_names if name not in modules], flag, raise_if_not_found)


def set_z3_leaf_modules_by_suffix(
    model: nn.Module, module_name_suffixes: list[str], flag: bool = True, raise_if_not_found: bool = True
) -> tuple[list[nn.Module], list[str]]:
    modules = dict(model.named_modules())
    found = [module for name, module in modules.items() if name.endswith(tuple(module_name_suffixes))]
    missing = [end for end in module_name_suffixes if not any(name.endswith(end) for name in modules)]
    return _mark(found, missing, flag, raise_if_not_found)


def apply_zero_leaf_module_config(model: nn.Module, leaf_cfg: Any) -> None:
    set_z3_leaf_modules(model, leaf_cfg.classes, raise_if_not_found=False)
    set_z3_leaf_modules_by_name(model, leaf_cfg.names, raise_if_not_found=False)
    set_z3_leaf_modules_by_suffix(model, leaf_cfg.name_suffixes, raise_if_not_found=False)


def _names_of(kind: type) -> set[type | str]:
    return {name for base in kind.__mro__ for name in (base, base.__name__, f"{base.__module__}.{base.__qualname__}")}


def _mark(
    found: list[nn.Module], missing: list[Any], flag: bool, raise_if_not_found: bool
) -> tuple[list[nn.Module], list[str]]:
    if missing and raise_if_not_found:
        raise InputError(f"the model has no module that fits {missing}; name one that it has")
    for module in found:
        set_z3_leaf_module(module, flag)
    return found, missing
