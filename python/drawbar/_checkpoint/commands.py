"""The part of `drawbar export` and `drawbar checkpoints` that has to do with pickles. The C++ command starts it."""

import reprlib
import signal
import sys
from pathlib import Path

import torch

from drawbar import _C
from drawbar._checkpoint.deepspeed_export import export_for_deepspeed
from drawbar._checkpoint.opened import OpenedCheckpoint
from drawbar._errors import InputError


def show(folder: Path) -> None:
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    opened = OpenedCheckpoint(folder)
    saved, short = opened.engine_state(), reprlib.Repr()
    short.maxdict = short.maxlist = 32
    short.maxstring = short.maxother = 100
    print(opened.weights.describe(), end="")
    if saved.get("optimizer"):
        print(f"optimizer: {saved['optimizer']}, which runs in Python")
    for label, value in ("groups", saved.get("options")), ("scheduler", saved.get("scheduler")):
        if value and any(value):
            print(f"{label}: {short.repr(value)}")
    print(f"client state: {short.repr(opened.client_state())}")


def main(command: str, source: str, out: str = "", dtype: str = "") -> None:
    try:
        if command == "show":
            show(Path(source))
        elif command == "deepspeed":
            export_for_deepspeed(Path(source), Path(out))
        else:
            _C.export_weights(OpenedCheckpoint(Path(source)).weights, Path(out), getattr(torch, dtype))
    except (InputError, OSError, RuntimeError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)


if __name__ == "__main__":
    main(*sys.argv[1:])
