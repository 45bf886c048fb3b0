"""Shows a resolved config, in which every key has been checked and has one spelling and one type."""

import functools
import json
from types import ModuleType, SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist

from drawbar import _C
from drawbar._config.source import ConfigSource, read_config
from drawbar._errors import InputError
from drawbar._log import deepspeed_logger

TYPES = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}


class ResolvedKeys:
    def __init__(self, native: _C.ResolvedConfig) -> None:
        self.native = native
        self.resolved: dict[str, Any] = json.loads(native.json())

    def get(self, key_path: str, default: Any = None) -> Any:
        """Returns the value of a key such as "fp16.enabled". A key that is off may be missing."""
        value = self.resolved
        for key in key_path.split("."):
            if key not in value:
                return default
            value = value[key]
        return value

    def cast_type(self) -> torch.dtype | None:
        """Returns the 16-bit dtype that the config casts the weights to, if it does."""
        return next((TYPES[name] for name in ("fp16", "bf16") if self.get(f"{name}.enabled")), None)


def resolve_blocks(**blocks: Any) -> ResolvedKeys:
    """Resolves some blocks by themselves, for a class that a program uses without an engine."""
    return ResolvedKeys(_C.ResolvedConfig(read_config({"train_batch_size": 1, **blocks}), 1, True, False))


def resolve_for_weights(config: ConfigSource | _C.Config) -> ResolvedKeys:
    return ResolvedKeys(_C.ResolvedConfig.for_weights(read_config(config)))


class DeepSpeedZeroConfig(SimpleNamespace):
    """The block "zero_optimization" as DeepSpeed's clients read it: keys are attributes, without "stage3_" in front."""

    def __init__(self, **block: Any) -> None:
        keys = {key.removeprefix("stage3_").replace("fp16", "16bit"): value for key, value in block.items()}
        defaults = {"stage": 0, "gather_16bit_weights_on_model_save": False}
        super().__init__(**defaults | {key: value for key, value in keys.items() if value != "auto"})
        for key in "offload_optimizer", "offload_param":
            setattr(self, key, SimpleNamespace(**{"device": "none"} | block[key]) if block.get(key) else None)
        leaves = {key: (block.get("leaf_module") or {}).get(key, []) for key in ("classes", "names", "name_suffixes")}
        self.leaf_module = SimpleNamespace(
            **{key: [one] if isinstance(one, str) else one for key, one in leaves.items()}
        )
        if block.get("elastic_checkpoint") and block.get("stage") == 3:
            deepspeed_logger.warning(
                "elastic checkpointing is deprecated and needless: any checkpoint loads on other ranks"
            )


class DeepSpeedConfig(ResolvedKeys):
    """A job's resolved config, whose top-level keys are attributes."""

    def __init__(
        self,
        config: ConfigSource | _C.Config,
        mpu: Any = None,
        *,
        ranks: int | None = None,
        has_own_optimizer: bool = False,
        has_own_scheduler: bool = False,
    ) -> None:
        self.source = read_config(config)
        self._param_dict: dict[str, Any] = json.loads(self.source.json(""))
        world_size = dist.get_world_size() if dist.is_initialized() else 1
        self.world_size: int = ranks or (mpu.get_data_parallel_world_size() if mpu else world_size)
        super().__init__(_C.ResolvedConfig(self.source, self.world_size, has_own_optimizer, has_own_scheduler))
        self.zero_optimization_stage: int = self.get("zero_optimization.stage", 0)
        self.zero_enabled: bool = self.zero_optimization_stage > 0
        self.fp16_enabled: bool = self.get("fp16.enabled")
        self.bfloat16_enabled: bool = self.get("bf16.enabled")

    @functools.cached_property
    def zero_config(self) -> DeepSpeedZeroConfig:
        """It also has the keys that only tune DeepSpeed, as they were written, since clients read them back."""
        written = self._param_dict.get("zero_optimization")
        return DeepSpeedZeroConfig(**(written if isinstance(written, dict) else {}) | self.get("zero_optimization", {}))

    def make_torch_class(self, block: str, module: ModuleType, first_argument: Any) -> Any:
        """Makes the optimizer or scheduler of that block, whose "type" is a class of torch's and no plugin."""
        try:
            return getattr(module, self.get(f"{block}.type"))(first_argument, **self.get(f"{block}.params"))
        except (TypeError, ValueError) as error:
            raise InputError(f"the config's \"{block}.params\" do not fit torch's class: {error}") from None

    def _configure_train_batch_size(self) -> None:
        """Works out the batch sizes that are None from those that a program has set."""
        keys = "train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"
        batch = DeepSpeedConfig({key: getattr(self, key) for key in keys}, ranks=self.world_size)
        vars(self).update({key: batch.get(key) for key in keys})

    def __getattr__(self, name: str) -> Any:
        if name in vars(self).get("resolved", ()):
            return self.resolved[name]
        raise AttributeError(f'Drawbar\'s DeepSpeedConfig has no "{name}"; read it from engine.config')
