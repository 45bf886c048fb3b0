"""Reads an optimizer class's options from its constructor: their types, defaults, ranges and help."""

import contextlib
import inspect
import json
import re
import types
import typing
from collections.abc import Iterator, Sequence
from inspect import Parameter
from typing import Annotated, Any, Literal, NamedTuple

_SCALARS: dict[Any, str] = {float: "number", int: "integer", bool: "bool", str: "text"}
_INTERVAL = re.compile(r"[\[(][^,]*,[^,]*[\])]")


class Option(NamedTuple):
    """An entry of an option table, as in the SDK's abi/plugin.h."""

    name: str
    type: str
    default_json: str | None
    range: str | None
    help: str


def options_of(optimizer: type) -> list[Option]:
    """An argument of a type that no config can hold is left out, and so keeps its default."""
    return [option for argument in _arguments_of(optimizer).values() if (option := _option_for(argument))]


def arguments_for(optimizer: type, params: dict[str, Any]) -> dict[str, Any]:
    """Gives checked options their Python types, since the check makes numbers floats and unwraps a list of one."""
    arguments, typed = _arguments_of(optimizer), dict(params)
    for option in (option for option in options_of(optimizer) if option.name in params):
        argument, value = arguments[option.name], params[option.name]
        if option.type in ("pair", "numbers"):
            values = value if isinstance(value, list) else [value]
            sequence = list if option.type == "numbers" and not isinstance(argument.default, tuple) else tuple
            typed[option.name] = sequence(_whole_if_wanted(one, argument) for one in values)
        elif option.type == "number":
            typed[option.name] = _whole_if_wanted(value, argument)
    return typed


def _whole_if_wanted(number: float, argument: Parameter) -> float:
    defaults = argument.default if isinstance(argument.default, tuple | list) else [argument.default]
    annotated = {part for hint in _parts_of(argument.annotation) for part in (hint, *typing.get_args(hint))}
    is_wanted = float not in annotated and (int in annotated or not any(isinstance(one, float) for one in defaults))
    return int(number) if is_wanted and float(number).is_integer() else number


def _arguments_of(optimizer: type) -> dict[str, Parameter]:
    """A constructor with **kwargs is taken to pass them on to its base class."""
    found: dict[str, Parameter] = {}
    for base in optimizer.__mro__:
        if base.__module__ in ("torch.optim.optimizer", "builtins") or "__init__" not in vars(base):
            continue
        constructor = inspect.unwrap(vars(base)["__init__"])
        arguments = list(inspect.signature(constructor).parameters.values())[1:]
        # The first is the parameters, or else *args.
        for argument in arguments[1:]:
            if argument.kind in (Parameter.POSITIONAL_OR_KEYWORD, Parameter.KEYWORD_ONLY):
                found.setdefault(argument.name, _evaluated(argument, constructor))
        if not any(argument.kind is Parameter.VAR_KEYWORD for argument in arguments):
            break
    return found


def _evaluated(argument: Parameter, constructor: Any) -> Parameter:
    """Each annotation is evaluated alone, since another may name a type that is imported only for type checkers."""
    alone = types.SimpleNamespace(__annotations__={"hint": argument.annotation})
    with contextlib.suppress(NameError, TypeError):
        hints = typing.get_type_hints(alone, getattr(constructor, "__globals__", {}), include_extras=True)
        return argument.replace(annotation=hints["hint"])
    return argument


def _parts_of(hint: Any) -> Iterator[Any]:
    """Yields the members of a union, and the texts that `Annotated` adds."""
    origin, parts = typing.get_origin(hint), typing.get_args(hint)
    if origin is Annotated:
        yield from _parts_of(parts[0])
        yield from (note for note in parts[1:] if isinstance(note, str))
    elif origin in (typing.Union, types.UnionType):
        yield from (part for member in parts for part in _parts_of(member))
    elif not isinstance(hint, str):
        yield hint


def _type_of_hint(hint: Any) -> str | None:
    origin, parts = typing.get_origin(hint), typing.get_args(hint)
    if origin is Literal:
        return _type_of_value(parts[0])
    if origin in (tuple, list, Sequence) and {float, int} & set(_parts_of(parts[0] if parts else None)):
        return "pair" if origin is tuple and len(parts) == 2 and parts[1] is not Ellipsis else "numbers"
    return _SCALARS.get(hint)


def _type_of_value(value: Any) -> str | None:
    """A default of 0 may stand for a float, as `weight_decay=0` does."""
    if isinstance(value, tuple | list) and value and all(_type_of_value(one) == "number" for one in value):
        return "pair" if isinstance(value, tuple) and len(value) == 2 else "numbers"
    return "number" if type(value) is int else _SCALARS.get(type(value))


def _option_for(argument: Parameter) -> Option | None:
    parts, default = list(_parts_of(argument.annotation)), argument.default
    notes = [part for part in parts if isinstance(part, str)]
    annotated = [kind for part in parts if (kind := _type_of_hint(part))]
    by_default = _type_of_value(default)
    # The default wins over an annotation that contradicts it, as in `momentum: int = 0.9`.
    also_fits = "integer" if type(default) is int and "number" not in annotated else "numbers"
    fits = {by_default, also_fits} if by_default in ("number", "pair") else {by_default}
    kind = next((kind for kind in annotated if kind in fits or not by_default), by_default)
    if kind is None and argument.annotation is Parameter.empty and default in (None, Parameter.empty):
        kind = "number"
    if kind is None:
        return None

    default_json = None if default is Parameter.empty else "null"
    with contextlib.suppress(ValueError):  # JSON has no infinity
        default_json = json.dumps(default, allow_nan=False) if by_default else default_json
    choices = [one for part in parts if typing.get_origin(part) is Literal for one in typing.get_args(part)]
    interval = next(filter(_INTERVAL.fullmatch, notes), None)
    allowed = "|".join(map(str, choices)) or None if kind == "text" else interval
    return Option(argument.name, kind, default_json, allowed, " ".join(note for note in notes if note != interval))
