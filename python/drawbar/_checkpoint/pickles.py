"""Reads and writes the format of torch.save, without running any code that a file names."""

import argparse
import contextlib
import copyreg
import datetime
import decimal
import importlib.util
import io
import pathlib
import pickle
import pickletools
import types
import uuid
import zipfile
from collections import OrderedDict
from collections.abc import Callable
from typing import IO, Any, NoReturn

import torch
from torch.utils import _pytree as pytree

from drawbar._errors import InputError

FIX = "pass those classes to torch.serialization.add_safe_globals before loading"

_PLAIN: tuple[type, ...] = (
    *(argparse.Namespace, types.SimpleNamespace, bytes, range, slice, frozenset, decimal.Decimal, uuid.UUID),
    *(datetime.date, datetime.datetime, datetime.time, datetime.timedelta, datetime.timezone),
)
_PATHS = pathlib.PosixPath, pathlib.PurePosixPath, pathlib.PureWindowsPath


class Inert:
    """Stands for an object whose class is not trusted. It has the saved attributes, and any other use is an error."""

    __slots__ = "__dict__", "_arguments", "_state", "_was_called"
    stands_for = ""
    _arguments: tuple[Any, ...]
    _state: Any
    _was_called: bool

    def __new__(cls, *arguments: Any) -> "Inert":
        made = super().__new__(cls)
        made._arguments, made._state, made._was_called = arguments, None, False
        return made

    def __init__(self, *_: Any) -> None:
        self._was_called = True

    def __setstate__(self, state: Any) -> None:
        if isinstance(state, dict):
            vars(self).update(state)
        else:
            self._state = state

    def __reduce__(self) -> tuple[Any, ...]:
        """`save` writes it as the object that it stands for."""
        state = vars(self) or self._state
        if self._was_called:
            return type(self), self._arguments, state
        return vars(copyreg)["__newobj__"], (type(self), *self._arguments), state

    def __repr__(self) -> str:
        return f"<inert {self.stands_for}>"

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        self._refuse()

    def _refuse(self, *_: object) -> NoReturn:
        raise InputError(f"this only stands for a {self.stands_for} in a checkpoint; if you trust it, {FIX}")

    __eq__ = __bool__ = __call__ = __getitem__ = _refuse
    __hash__ = object.__hash__


def inert_class(name: str) -> type[Inert]:
    return type("Inert", (Inert,), {"stands_for": name, "__slots__": ()})


def inert_classes_in(value: Any) -> str:
    """Lists those among the value's dicts, lists and tuples."""
    kinds = (leaf if isinstance(leaf, type) else type(leaf) for leaf in pytree.tree_leaves(value))
    return ", ".join(sorted({kind.stands_for for kind in kinds if issubclass(kind, Inert)}))


def untrusted_classes_in(source: bytes | pathlib.Path) -> list[str]:
    return _untrusted_and_plain(source)[0]


def load(source: bytes | pathlib.Path) -> Any:
    """Loads with torch's restricted loader, and makes objects of other classes inert. A file's tensors are mapped."""
    untrusted, plain = _untrusted_and_plain(source)

    def load_with(containers: dict[str, type]) -> Any:
        stand_ins = [
            (_maker_of(containers[name]) if name in containers else inert_class(name), name) for name in untrusted
        ]
        with torch.serialization.safe_globals([*plain, *stand_ins]):
            return torch.load(_opened(source), "cpu", weights_only=True, mmap=not isinstance(source, bytes))

    with contextlib.suppress(pickle.UnpicklingError):
        return load_with({})
    # torch's loader puts items only into plain dicts and lists, so those must stand for other containers.
    with zipfile.ZipFile(_opened(source)) as archive:
        containers = _containers_in(archive.read(next(one for one in archive.namelist() if one.endswith("/data.pkl"))))
    with contextlib.suppress(pickle.UnpicklingError):
        return load_with(containers)
    # numpy's arrays of objects or records are not trusted, and are made by the same functions as its numbers.
    untrusted += [name for _, name in plain if name.startswith("numpy.")]
    plain = [(kind, name) for kind, name in plain if name not in untrusted]
    return load_with(containers)


def save(value: Any, file: pathlib.Path | IO[bytes]) -> None:
    torch.save(value, file, types.SimpleNamespace(__name__="pickle", Pickler=_Pickler))


def pack(value: Any) -> bytes:
    save(value, file := io.BytesIO())
    return file.getvalue()


class _Pickler(pickle._Pickler):
    def save_global(self, obj: Any, name: str | None = None) -> None:
        if not (isinstance(obj, type) and issubclass(obj, Inert)):
            return super().save_global(obj, name)  # type: ignore[misc, no-any-return]
        module, _, name = obj.stands_for.rpartition(".")
        vars(self)["write"](pickle.GLOBAL + f"{module}\n{name}\n".encode())


def _opened(source: bytes | pathlib.Path) -> IO[bytes] | pathlib.Path:
    return io.BytesIO(source) if isinstance(source, bytes) else source


def _untrusted_and_plain(source: bytes | pathlib.Path) -> tuple[list[str], list[tuple[Any, str]]]:
    """Sorts the classes that the file names and torch does not know. The plain ones only hold values."""
    unknown = set(torch.serialization.get_unsafe_globals_in_checkpoint(_opened(source)))
    plain: dict[str, Any] = {f"{kind.__module__}.{kind.__name__}": kind for kind in _PLAIN}
    plain |= {f"{module}.{kind.__name__}": kind for kind in _PATHS for module in ("pathlib", "pathlib._local")}
    allowed = [(plain[name], name) for name in unknown & plain.keys()]
    if any(name.startswith("numpy.") for name in unknown) and importlib.util.find_spec("numpy"):
        allowed += _numbers_of_numpy()
    return sorted(unknown - {name for _, name in allowed}), allowed


def _numbers_of_numpy() -> list[tuple[Any, str]]:
    """Schedulers and client states often hold those."""
    import numpy

    makers: list[Any] = [numpy.float64().__reduce__()[0], numpy.zeros(0).__reduce__()[0]]
    kinds: list[Any] = [numpy.dtype, numpy.ndarray, *{type(numpy.dtype(code)) for code in "?bBhHiIlLqQefdgFDGSUMm"}]
    return [(maker, f"numpy.{core}.multiarray.{maker.__name__}") for maker in makers for core in ("core", "_core")] + [
        (kind, f"{kind.__module__}.{kind.__name__}") for kind in kinds
    ]


def _maker_of(container: type) -> Callable[..., Any]:
    return type("Container", (), {"__new__": lambda *_: container()})


def _containers_in(pickled: bytes) -> dict[str, type]:
    """Follows the pickle's stack, to learn which classes' objects get items as a dict or a list does."""
    stack: list[Any] = []  # for each object, the name of its class, if that is known
    memo: dict[Any, Any] = {}
    found: dict[str, type] = {}
    for opcode, argument, _ in pickletools.genops(pickled):
        taken = opcode.stack_before
        if pickletools.markobject in taken:
            while stack.pop() is not pickletools.markobject:
                pass
            taken = taken[: taken.index(pickletools.markobject)]
        first = [None, *(stack.pop() for _ in taken)][-1]
        if opcode.name.startswith(("SETITEM", "APPEND")):
            found[first or ""] = OrderedDict if opcode.name.startswith("SETITEM") else list
        elif opcode.name.endswith("PUT"):
            memo[argument] = stack[-1]
        elif opcode.name.endswith("GET"):
            first = memo[argument]
        elif opcode.name == "GLOBAL":
            first = str(argument).replace(" ", ".")
        elif opcode.name == "MARK":
            first = pickletools.markobject
        elif opcode.name not in ("REDUCE", "NEWOBJ", "BUILD"):
            first = None
        stack += [first] * len(opcode.stack_after)
    return found
