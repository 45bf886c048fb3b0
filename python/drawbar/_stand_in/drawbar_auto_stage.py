"""Keeps a config's `"stage": "auto"` for `initialize`, where Accelerate would put its default of 2."""

import functools
import os
from typing import Any


class AutoStage(int):
    """Accelerate and transformers take it for a stage below 3, so they load the model whole."""

    is_auto = True

    def __deepcopy__(self, _: object) -> "AutoStage":
        return self

    def __reduce__(self) -> tuple[type, tuple[int]]:
        """Trainer pickles its arguments, which must load without this file."""
        return int, (int(self),)


def adapt_plugin(module: Any) -> None:
    @functools.wraps(fill_in := module.DeepSpeedPlugin.__post_init__)
    def fill_in_but_the_stage(self: Any) -> None:
        has_config = (self.hf_ds_config or os.environ.get("ACCELERATE_DEEPSPEED_CONFIG_FILE", "none")) != "none"
        if has_config and self.zero_stage is None and "ACCELERATE_DEEPSPEED_ZERO_STAGE" not in os.environ:
            self.zero_stage = AutoStage(2)
        fill_in(self)

    module.DeepSpeedPlugin.__post_init__ = fill_in_but_the_stage
