"""Trains any PyTorch model on many ranks from a DeepSpeed config. docs/python.md is the manual.

The names in __all__ are the API. Modules whose names start with an underscore may change.
"""

# This import comes first, since the compiled module would crash on another torch.
from drawbar import _torch_check  # noqa: F401  # isort: skip

from drawbar import fused, zero
from drawbar._as_deepspeed import as_deepspeed
from drawbar._build import VERSION
from drawbar._data.loader import Loader
from drawbar._engine.engine import Engine
from drawbar._engine.fragments import (
    safe_get_full_fp32_param,
    safe_get_full_grad,
    safe_get_full_optimizer_state,
    safe_set_full_fp32_param,
    safe_set_full_grad,
    safe_set_full_optimizer_state,
)
from drawbar._engine.initialize import initialize
from drawbar._errors import Error, InputError, PeerError
from drawbar._fused.tiled import TiledFusedLogitsLoss, TiledMLP
from drawbar._log import send_messages_to_logging as _send_messages_to_logging
from drawbar._memory.estimate import MemoryEstimate, estimate_memory
from drawbar._packages.installed import report_packages as _report_packages
from drawbar._parallel.distributed import init_distributed
from drawbar._parallel.layers import EmbeddingBag1D, MoE
from drawbar._stop_signals import catch_stop_signals
from drawbar._zero.gathered import GatheredParameters
from drawbar._zero.leaf_modules import set_z3_leaf_modules

__version__ = VERSION
__all__ = [
    "EmbeddingBag1D",
    "Engine",
    "Error",
    "GatheredParameters",
    "InputError",
    "Loader",
    "MemoryEstimate",
    "MoE",
    "PeerError",
    "TiledFusedLogitsLoss",
    "TiledMLP",
    "as_deepspeed",
    "catch_stop_signals",
    "estimate_memory",
    "fused",
    "init_distributed",
    "initialize",
    "safe_get_full_fp32_param",
    "safe_get_full_grad",
    "safe_get_full_optimizer_state",
    "safe_set_full_fp32_param",
    "safe_set_full_grad",
    "safe_set_full_optimizer_state",
    "set_z3_leaf_modules",
    "zero",
]

_send_messages_to_logging()
_report_packages()
