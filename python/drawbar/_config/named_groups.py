"""Applies "optimizer.groups" to an optimizer of torch's. The C++ engine does that for the config's plugin."""

from collections.abc import Mapping
from fnmatch import fnmatchcase
from typing import Any

from torch import Tensor
from torch.optim import Optimizer

from drawbar._config.resolved import ResolvedKeys
from drawbar._errors import InputError

_MEMBERS = ("params", "param_names")  # the keys of a group that have an entry for each parameter


def add_named_groups(optimizer: Optimizer, tensors: Mapping[str, Tensor], config: ResolvedKeys, scheduler: Any) -> None:
    """Moves the parameters that the config's groups name into new groups at the end, with those groups' options."""
    is_scheduled = hasattr(scheduler, "step") or any("initial_lr" in group for group in optimizer.param_groups)
    open_groups = list(optimizer.param_groups)
    for number, named in enumerate(config.get("optimizer.groups", [])):
        subject = f'"optimizer.groups[{number}]"'
        wanted, options = _named_tensors(named["names"], tensors, subject), _options(named, optimizer, subject)
        for group in list(open_groups):
            is_taken = [id(parameter) in wanted for parameter in group["params"]]
            if not any(is_taken):
                continue
            if is_scheduled and (not all(is_taken) or options.get("lr", group.get("lr")) != group.get("lr")):
                raise InputError(
                    f"{subject} changes the optimizer's groups, which its scheduler has read already; give "
                    "`lr_scheduler` as a function of the optimizer, or make that group in the program"
                )
            if all(is_taken):
                group.update(options)
                open_groups = [other for other in open_groups if other is not group]
            else:
                optimizer.param_groups.append(group | options | _take_out(group, is_taken))


def _named_tensors(patterns: str | list[str], tensors: Mapping[str, Tensor], subject: str) -> set[int]:
    patterns = [patterns] if isinstance(patterns, str) else patterns
    found = {id(tensor) for name, tensor in tensors.items() if any(fnmatchcase(name, one) for one in patterns)}
    if not found:
        example = next(iter(tensors))
        raise InputError(f'{subject} names no parameter; its patterns must match all of a name, such as "{example}"')
    return found


def _options(named: dict[str, Any], optimizer: Optimizer, subject: str) -> dict[str, Any]:
    options = named.get("params", {})
    for key in sorted(options.keys() - (optimizer.param_groups[0].keys() - set(_MEMBERS))):
        raise InputError(f'{subject} sets "{key}", which {type(optimizer).__name__} does not have; remove it')
    return {key: tuple(value) if isinstance(value, list) else value for key, value in options.items()}


def _take_out(group: dict[str, Any], is_taken: list[bool]) -> dict[str, list[Any]]:
    taken = {}
    for key in group.keys() & _MEMBERS:
        entries = list(zip(group[key], is_taken, strict=True))
        taken[key], group[key] = [one for one, goes in entries if goes], [one for one, goes in entries if not goes]
    return taken
