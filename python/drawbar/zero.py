"""ZeRO-3's public names, as in deepspeed.zero."""

from drawbar._zero.gathered import GatheredParameters, register_external_parameter, unwrap_model_for_generation
from drawbar._zero.guard import ZeroParamStatus
from drawbar._zero.init import Init

__all__ = [
    "GatheredParameters",
    "Init",
    "ZeroParamStatus",
    "register_external_parameter",
    "unwrap_model_for_generation",
]
