"""Lets a run of Trainer or Accelerate be killed at any moment, or come from DeepSpeed, and still resume.

Trainer takes the folder checkpoint-N with the highest number, whole or not, and deletes older ones as soon as a save
returns, which a decoupled one does early.
"""

import contextlib
import functools
import json
import os
import re
import sys
from pathlib import Path
from typing import Any


def _is_unfinished(folder: Path) -> bool:
    """Trainer writes its state last, except for a decoupled save's file `latest`."""
    try:
        json.loads((folder / "trainer_state.json").read_bytes())
    except (OSError, ValueError):
        return folder.exists()
    return any(folder.glob("global_step*")) and not any(
        (folder / name).exists() for name in ("latest", "latest_universal")
    )


def adapt_trainer_utils(utils: Any) -> None:
    highest_numbered = utils.get_last_checkpoint

    @functools.wraps(highest_numbered)
    def get_last_checkpoint(folder: str) -> Any:
        # Only rank 0 makes Trainer's folder, and the others may be here first.
        if not os.path.exists(folder):
            return None
        # Programs without Trainer use this function too, on folders that never get its files.
        if not any(
            any(Path(folder).glob(f"checkpoint-*/{name}")) for name in ("training_args.bin", "trainer_state.json")
        ):
            return highest_numbered(folder)
        steps = {
            int(found[1]): found[0] for name in os.listdir(folder) if (found := re.fullmatch(r"checkpoint-(\d+)", name))
        }
        for path in (os.path.join(folder, steps[step]) for step in sorted(steps, reverse=True)):
            if os.path.isdir(path) and not _is_unfinished(Path(path)):
                return path
            print(f"warning: {path}: its save has not ended, so it is passed over", file=sys.stderr)
        return None

    utils.get_last_checkpoint = get_last_checkpoint


def adapt_accelerator(module: Any) -> None:
    """Accelerate writes its own files over the earlier ones, or deletes those first, so its saves must block."""

    @functools.wraps(save_state := module.Accelerator.save_state)
    def save_state_blocking(self: Any, *args: Any, **kwargs: Any) -> Any:
        with contextlib.ExitStack() as engines:
            for model in (one for one in self._models if hasattr(type(one), "wait_for_checkpoint")):
                engines.enter_context(model._checkpoints.blocking())
            return save_state(self, *args, **kwargs)

    module.Accelerator.save_state = save_state_blocking


def adapt_trainer(module: Any) -> None:
    module.get_last_checkpoint = sys.modules["transformers.trainer_utils"].get_last_checkpoint
    save_checkpoint, save_rng_state = module.Trainer._save_checkpoint, module.Trainer._save_rng_state

    @functools.wraps(save_checkpoint)
    def save_and_restore_limit(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not self.is_deepspeed_enabled:
            return save_checkpoint(self, *args, **kwargs)
        # After its last save, or with each for the Hub, Trainer uses the folder at once.
        must_wait, limit = self.control.should_training_stop or self.args.push_to_hub, self.args.save_total_limit
        try:
            with self.model_wrapped._checkpoints.blocking() if must_wait else contextlib.nullcontext():
                return save_checkpoint(self, *args, **kwargs)
        finally:
            self.args.save_total_limit = limit

    # This is the last call that all ranks make before Trainer writes its state and deletes older checkpoints.
    @functools.wraps(save_rng_state)
    def save_on_all_ranks(self: Any, *args: Any, **kwargs: Any) -> None:
        save_rng_state(self, *args, **kwargs)
        if self.is_deepspeed_enabled:
            self.model_wrapped._native.wait_for_ranks()
            if self.model_wrapped._checkpoints.under_way and self.args.save_total_limit:
                self.args.save_total_limit += 1

    # Trainer loads the scheduler from a file of its own, which DeepSpeed's run may have written.
    @functools.wraps(load_scheduler := module.Trainer._load_optimizer_and_scheduler)
    def load_and_fit_scheduler(self: Any, checkpoint: str | None) -> None:
        load_scheduler(self, checkpoint)
        if checkpoint and self.is_deepspeed_enabled:
            state = self.lr_scheduler.state_dict()
            self.lr_scheduler.load_state_dict(self.model_wrapped._checkpoints.with_own_groups(state))

    module.Trainer._load_optimizer_and_scheduler = load_and_fit_scheduler
    module.Trainer._save_checkpoint, module.Trainer._save_rng_state = save_and_restore_limit, save_on_all_ranks
