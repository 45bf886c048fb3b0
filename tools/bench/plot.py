"""Draws the step times."""

import math
from pathlib import Path
from statistics import median

import matplotlib
from matplotlib.figure import Figure
from runs import describe_machine
from steps import DEEPSPEED_ZERO3, DRAWBAR_ZERO2, StepResults


def draw(table: list[list[StepResults]], file: Path) -> None:
    """Draws one panel for each model and precision. The whiskers show the range of the runs."""
    results = [result for row in table for result in row]
    columns = min(len(results), 3)
    rows = math.ceil(len(results) / columns)
    figure = Figure(figsize=(4.2 * columns, 0.4 + 2.1 * rows), layout="constrained")
    for number, result in enumerate(results, 1):
        panel = figure.add_subplot(rows, columns, number)
        runs = {name: times for name, times in reversed(result.milliseconds.items()) if name != DEEPSPEED_ZERO3}
        ranges = [[abs(end(times) - median(times)) for times in runs.values()] for end in (min, max)]
        colors = ["#1f6fb2" if name.startswith(DRAWBAR_ZERO2) else "#a6a6a6" for name in runs]
        panel.barh(list(runs), [median(times) for times in runs.values()], xerr=ranges, color=colors)
        panel.set_title(result.title(), fontsize=10)
        panel.spines[["top", "right"]].set_visible(False)
    figure.supxlabel(f"Milliseconds a step on {describe_machine()}", fontsize=10)
    with matplotlib.rc_context({"svg.fonttype": "none"}):
        figure.savefig(file, metadata={"Creator": None, "Date": None} if file.suffix == ".svg" else None)
