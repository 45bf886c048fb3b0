"""Finds the files that a source file includes. Paths are relative to the working folder, the project's root."""

import os
import re
from functools import cache
from pathlib import Path

ROOTS = [Path(root) for root in ("include", "core", "lib", "tools", "tests", "plugins", "sdk", "sdk/include")]
LIBTORCH = ("ATen/", "c10/", "torch/")


@cache
def includes_of(file: Path) -> tuple[list[Path], list[str]]:
    """The project's own files that it names, and the other headers."""
    own, others = [], []
    for name in re.findall(r'^\s*#\s*include\s*["<](.+?)[">]', file.read_text(), re.MULTILINE):
        found = next((root / name for root in [file.parent, *ROOTS] if (root / name).is_file()), None)
        if found:
            own.append(Path(os.path.normpath(found)))
        else:
            others.append(name)
    return own, others


def closure_of(file: Path) -> set[Path]:
    """The file, and all of the project's files that it includes, directly or not."""
    seen, waiting = {file}, [file]
    while waiting:
        new = set(includes_of(waiting.pop())[0]) - seen
        seen |= new
        waiting += new
    return seen


def libtorch_headers_of(file: Path) -> set[str]:
    return {name for one in closure_of(file) for name in includes_of(one)[1] if name.startswith(LIBTORCH)}
