"""deepspeed.checkpointing is torch's activation checkpointing. DeepSpeed's options only say where activations wait."""

from collections.abc import Callable
from typing import Any

import torch.utils.checkpoint

from drawbar import _C

_is_configured = False


def checkpoint(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    output = torch.utils.checkpoint.checkpoint(function, *args, use_reentrant=False, **kwargs)
    # DeepSpeed unpacks a single output, and gives several as a tuple.
    if isinstance(output, list | tuple):
        return output[0] if len(output) == 1 else tuple(output)
    return output


def configure(mpu_: Any, deepspeed_config: Any = None, *options: Any, **named_options: Any) -> None:
    global _is_configured
    _is_configured = True
    if any(options) or any(named_options.values()):
        _C.note("the options of checkpointing.configure tune DeepSpeed and have no effect here")


def is_configured() -> bool:
    return _is_configured


def reset() -> None:
    """There is nothing to do, since no activations are kept between steps."""
