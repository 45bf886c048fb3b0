"""DeepSpeed's command-line flags, and the names that its clients use to talk about a config."""

import argparse
import enum
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

from drawbar._config import resolved


def add_config_arguments(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    group = parser.add_argument_group("DeepSpeed")
    for name, note in ("deepspeed", ""), ("deepscale", ", by its old name"):
        group.add_argument(f"--{name}", action="store_true", help=f"For the program: use DeepSpeed{note}")
        group.add_argument(f"--{name}_config", help=f"The config file{note}")
    return parser


def get_bfloat16_config(param_dict: Mapping[str, Any]) -> SimpleNamespace:
    return SimpleNamespace(enabled=resolved.resolve_for_weights(param_dict).get("bf16.enabled"))


class OffloadDeviceEnum(str, enum.Enum):
    none = "none"
    cpu = "cpu"
    nvme = "nvme"


class OffloadStateTypeEnum(str, enum.Enum):
    optim_states = "optim_states"
    hp_params = "hp_params"
    lp_params = "lp_params"
    lp_grads = "lp_grads"
    contiguous_grad_buffer = "contiguous_grad_buffer"


class ZeroStageEnum(enum.IntEnum):
    disabled = 0
    optimizer_states = 1
    gradients = 2
    weights = 3
