"""Runs each peer with the better of glibc's allocator and tcmalloc, since Drawbar tunes its own allocator."""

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
    """Returns LD_PRELOAD for the allocator. It tests the library, since ld.so only warns if it cannot load one."""
    if allocator == GLIBC:
        return ""
    library = Path(sys.prefix, "lib/libtcmalloc_minimal.so").resolve()
    if str(library) not in output_of(["cat", "/proc/self/maps"], {**os.environ, "LD_PRELOAD": str(library)}):
        raise SystemExit(f"cannot preload {library}; use a Python with the packages of tools/bench/environment.yml")
    return str(library)


class Trials:
    """Collects the runs of one program under each allocator. Drawbar itself always runs without a preload."""

    def __init__(self, title: str, run: Run, *, is_peer: bool = True) -> None:
        self.title, self.run, self.is_peer = title, run, is_peer
        self.preloads = {name: preload_for(name) for name in ((GLIBC, TCMALLOC) if is_peer else (GLIBC,))}
        self.runs: dict[str, list[dict[str, float]]] = defaultdict(list)

    def repeat(self, *deciding: str) -> None:
        """Runs the program again.

        The first call tries each allocator, and later calls only those that won in the `deciding` figures, or in any
        figure if none is named.
        """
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
        """Returns the figure from each run with that allocator, by default the allocator with the best value."""
        return [figures[figure] for figures in self.runs[allocator or self.winner(figure)]]
