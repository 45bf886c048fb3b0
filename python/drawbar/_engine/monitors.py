"""The monitors that only Python has: Weights & Biases, and the program's own figures."""

import importlib.util
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch

from drawbar import _C
from drawbar._config.resolved import ResolvedKeys
from drawbar._errors import InputError

Figures = list[tuple[str, float, int]]  # tags, values and steps


class Monitor:
    """This is `engine.monitor`, which hands the program's figures to the config's monitors."""

    def __init__(self, engine: _C.Engine, config: ResolvedKeys) -> None:
        self._engine = weakref.ref(engine)
        self.enabled = any(config.get(block) for block in ("tensorboard", "csv_monitor", "wandb"))

    def write_events(self, event_list: Iterable[tuple[str, Any, int]]) -> None:
        """Takes tags, values and steps. Only rank 0's are written."""
        if self.enabled and (engine := self._engine()):
            with torch.no_grad():
                engine.write_figures([(str(tag), float(value), int(step)) for tag, value, step in event_list])


def wandb_monitor(config: ResolvedKeys) -> Callable[[Figures], None] | None:
    """All ranks call. Rank 0 starts the run, and only it is given figures."""
    if not (block := config.get("wandb")):
        return None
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
