"""Takes a config as DeepSpeed's callers write it, and shows what the engine has made of it."""

import argparse
import enum
import json
from collections.abc import Mapping
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist

from drawbar import _C
from drawbar._config import ConfigSource, named_type, read_config, value_at
from drawbar._deepspeed.errors import UsageError
from drawbar._deepspeed.utils import logger
from drawbar._errors import InputError

LEAF_MODULE_KEYS = ("classes", "names", "name_suffixes")


def add_config_arguments(parser: argparse.ArgumentParser) -> argparse.ArgumentParser:
    group = parser.add_argument_group("DeepSpeed")
    for name, note in ("deepspeed", ""), ("deepscale", ", by its old name"):
        group.add_argument(f"--{name}", action="store_true", help=f"For the program: use DeepSpeed{note}")
        group.add_argument(f"--{name}_config", help=f"The config file{note}")
    return parser


def read(source: "ConfigSource | DeepSpeedConfig") -> _C.Config:
    if isinstance(source, DeepSpeedConfig):
        source = source._param_dict
    if isinstance(source, Mapping):
        # TRL adds keys such as "zero_optimization.reduce_bucket_size", which DeepSpeed ignores.
        source = {key: value for key, value in source.items() if "." not in str(key)}
    return read_config(source)


def resolve(config: _C.Config, ranks: int) -> _C.ResolvedConfig:
    try:
        return _C.ResolvedConfig(config, ranks)
    except InputError as error:
        raise UsageError(str(error)) from None


def resolve_blocks(**blocks: Any) -> _C.ResolvedConfig:
    return resolve(read_config({"train_batch_size": 1, **blocks}), 1)


def get_bfloat16_config(param_dict: Mapping[str, Any]) -> SimpleNamespace:
    return SimpleNamespace(enabled=named_type(read(param_dict)) == torch.bfloat16)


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


class DeepSpeedZeroConfig(SimpleNamespace):
    """The block "zero_optimization". Keys are attributes, without "stage3_" in front."""

    def __init__(self, **block: Any) -> None:
        keys = {key.removeprefix("stage3_").replace("fp16", "16bit"): value for key, value in block.items()}
        defaults = {"stage": 0, "gather_16bit_weights_on_model_save": False}
        super().__init__(**defaults | {key: value for key, value in keys.items() if value != "auto"})
        if block.get("elastic_checkpoint") and block.get("stage") == 3:
            logger.warning("elastic checkpointing is deprecated and needless: any checkpoint loads on other ranks")
        for key in "offload_optimizer", "offload_param":
            setattr(self, key, SimpleNamespace(**{"device": "none"} | block[key]) if block.get(key) else None)
        device = self.offload_optimizer.device if self.offload_optimizer else "none"
        self.offloads_optimizer = bool(block.get("cpu_offload")) or device != "none"
        leaves = {key: (block.get("leaf_module") or {}).get(key) or [] for key in LEAF_MODULE_KEYS}
        self.leaf_module = SimpleNamespace(
            **{key: [value] if isinstance(value, str) else value for key, value in leaves.items()}
        )


class DeepSpeedConfig:
    """A checked config. The keys of the resolved one are attributes."""

    def __init__(self, config: "ConfigSource | _C.Config", mpu: Any = None) -> None:
        given = config if isinstance(config, _C.Config) else read(config)
        self._param_dict: dict[str, Any] = value_at(given, "")
        self.world_size = dist.get_world_size() if dist.is_initialized() else 1
        if mpu is not None:
            self.world_size = mpu.get_data_parallel_world_size()
        self.resolved: dict[str, Any] = json.loads(resolve(given, self.world_size).json())

        zero = self._param_dict.get("zero_optimization")
        self.zero_config = DeepSpeedZeroConfig(**zero if isinstance(zero, dict) else {})
        stages = {"zero1": 1, "zero2": 2, "zero3": 3}
        self.zero_optimization_stage = self.zero_config.stage = stages.get(self.resolved["sharding"]["type"], 0)
        self.zero_enabled = self.zero_optimization_stage > 0
        self.fp16_enabled, self.bfloat16_enabled = (self.resolved[half]["enabled"] for half in ("fp16", "bf16"))

    def _configure_train_batch_size(self) -> None:
        """After a program has set some of the three, works out the others."""
        keys = "train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"
        batch = json.loads(resolve(read({key: getattr(self, key) for key in keys}), self.world_size).json())
        vars(self).update({key: batch[key] for key in keys})

    def __getattr__(self, name: str) -> Any:
        if name in vars(self).get("resolved", ()):
            return self.resolved[name]
        raise AttributeError(f'Drawbar\'s DeepSpeedConfig has no "{name}"; read it from engine.config')
