"""Gives a peer the better of glibc's allocator and tcmalloc, since Drawbar tunes its own."""

import os
import sys
from collections import defaultdict
from collections.abc import Callable
from functools import cache
from pathlib import Path

from runs import output_of, print_progress

GLIBC, TCMALLOC = "glibc", "tcmalloc"
# Runs a program with the given LD_PRELOAD, and returns its figures, of which less is better.
Run = Callable[[str], dict[str, float]]


@cache
def preload_for(allocator: str) -> str:
    """The value of LD_PRELOAD. The loader only warns of a library that it cannot load, so this tries it out."""
    if allocator == GLIBC:
        return ""
    library = Path(sys.prefix, "lib/libtcmalloc_minimal.so").resolve()
    if str(library) not in output_of(["cat", "/proc/self/maps"], {**os.environ, "LD_PRELOAD": str(library)}):
        raise SystemExit(f"cannot preload {library}; use a Python with the packages of tools/bench/environment.yml")
    return str(library)


class Trials:
    """The runs of one program, by allocator. Drawbar's have no preload."""

    def __init__(self, title: str, run: Run, *, is_peer: bool = True) -> None:
        self.title, self.run, self.is_peer = title, run, is_peer
        self.preloads = {name: preload_for(name) for name in ((GLIBC, TCMALLOC) if is_peer else (GLIBC,))}
        self.runs: dict[str, list[dict[str, float]]] = defaultdict(list)

    def repeat(self, *deciding: str) -> None:
        """The first call tries each allocator. Later ones use the winners in the deciding figures, by default all."""
        allocators = {self.winner(figure) for figure in deciding or self.figures()} if self.runs else self.preloads
        for allocator in sorted(allocators):
            figures = self.run(self.preloads[allocator])
            self.runs[allocator].append(figures)
            print_progress(f"{self.title}{f' with {allocator}' if self.is_peer else ''}: {figures}")

    def figures(self) -> list[str]:
        return list(self.runs[GLIBC][0])

    def winner(self, figure: str) -> str:
        return min(self.runs, key=lambda allocator: self.runs[allocator][0][figure])

    def values(self, figure: str, allocator: str | None = None) -> list[float]:
        """The figure of each run with that allocator, by default the one that wins in it."""
        return [figures[figure] for figures in self.runs[allocator or self.winner(figure)]]
