"""Imports an optimizer class, and makes an instance of it with a config's options."""

import inspect
import pkgutil
from collections.abc import Mapping
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from drawbar._errors import InputError, in_one_line
from drawbar._packages.installed import class_entries
from drawbar._packages.options import Option, arguments_for, options_of


def import_class(reference: str) -> type[Optimizer]:
    """A reference comes from an installed entry point or from the command line, and never from a config."""
    try:
        found = pkgutil.resolve_name(reference)
    except Exception as error:
        raise InputError(f"{reference}: cannot import it: {in_one_line(error)}") from error
    if not (isinstance(found, type) and issubclass(found, Optimizer)):
        raise InputError(f"{reference}: it is no subclass of torch.optim.Optimizer; name one, as in module:Class")
    return found


def describe(reference: str) -> tuple[str, str, str, list[Option]]:
    """Returns the class's name, its package's version, a summary and its options."""
    entry = next((entry for entry in class_entries() if entry.value == reference), None)
    if entry and len(rivals := {other.value for other in class_entries(entry.name.lower())}) > 1:
        raise InputError(
            f'the classes {" and ".join(sorted(rivals))} are both installed as "{entry.name}"; uninstall one'
        )
    found = import_class(reference)
    name = entry.name.lower() if entry else found.__name__
    summary = inspect.cleandoc(found.__doc__ or "an optimizer class").partition("\n")[0]
    return name, entry.dist.version if entry and entry.dist else "", summary, options_of(found)


def make_optimizer(reference: str, parameters: Any, names: Mapping[Tensor, str], params: dict[str, Any]) -> Optimizer:
    """The groups get torch's "param_names" afterwards, since a constructor may expect bare tensors."""
    found = import_class(reference)
    try:
        optimizer = found(parameters, **arguments_for(found, params))
    except (TypeError, ValueError, AssertionError) as error:
        raise InputError(f'{reference} refuses its "params": {in_one_line(error)}') from error
    for group in optimizer.param_groups:
        group.setdefault("param_names", [names.get(parameter, "") for parameter in group["params"]])
    return optimizer
