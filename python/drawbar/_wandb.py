"""The config's "wandb" block: a monitor that logs to Weights & Biases."""

import importlib.util
from collections.abc import Callable
from typing import Any

from drawbar import _C
from drawbar._errors import InputError

Figures = list[tuple[str, float, int]]  # tags, values and steps


def wandb_monitor(block: dict[str, Any]) -> Callable[[Figures], None]:
    """All ranks call. Rank 0 starts the run, and only it is given figures."""
    if importlib.util.find_spec("wandb") is None:
        raise InputError('the config enables "wandb", which is not installed; run `pip install wandb`')
    if _C.rank() != 0:
        return lambda _: None
    import wandb

    run = wandb.init(project=block["project"], group=block.get("group"), entity=block.get("team"))

    def log(figures: Figures) -> None:
        for tag, value, step in figures:
            if step >= run.step:
                run.log({tag: value}, step=step)
            else:
                # wandb would drop a figure whose step lies before that of another curve.
                run.log({tag: value, f"{tag}_step": step})

    return log
