"""The methods of DeepSpeed's engine that only read its config."""

from typing import Any

import torch

from drawbar._config import TYPES
from drawbar._deepspeed.config import DeepSpeedConfig


class ConfigGetters:
    _config: DeepSpeedConfig

    def zero_optimization(self) -> bool:
        return self._config.zero_enabled

    def zero_optimization_stage(self) -> int:
        return self._config.zero_optimization_stage

    def zero_optimization_partition_gradients(self) -> bool:
        return self.zero_optimization_stage() >= 2

    def zero_optimization_partition_weights(self) -> bool:
        return self.zero_optimization_stage() == 3

    def zero_gather_16bit_weights_on_model_save(self) -> bool:
        return bool(self._config.zero_config.gather_16bit_weights_on_model_save)

    def zero_offload_optimizer(self) -> Any:
        return self._config.zero_config.offload_optimizer

    def zero_offload_param(self) -> Any:
        return self._config.zero_config.offload_param

    def fp16_enabled(self) -> bool:
        return bool(self._config.fp16_enabled)

    def bfloat16_enabled(self) -> bool:
        return bool(self._config.bfloat16_enabled)

    def torch_autocast_enabled(self) -> bool:
        return "torch_autocast" in self._config.resolved

    def torch_autocast_dtype(self) -> torch.dtype | None:
        return TYPES.get(self._config.resolved.get("torch_autocast", {}).get("dtype"))

    def dynamic_loss_scale(self) -> bool:
        return bool(self._config.precision["params"].get("loss_scale") == 0)

    def get_data_types(self) -> tuple[torch.dtype, torch.dtype]:
        """Of the weights, and of the sums over micro-batches."""
        weight = torch.float16 if self.fp16_enabled() else torch.bfloat16 if self.bfloat16_enabled() else torch.float32
        return weight, TYPES.get(self._config.precision["params"].get("accumulation"), weight)

    def get_batch_info(self) -> tuple[int, int, int]:
        config = self._config
        return config.train_batch_size, config.train_micro_batch_size_per_gpu, config.gradient_accumulation_steps

    def gradient_clipping(self) -> float:
        return float(self._config.gradient_clipping)

    def managed_gradient_accumulation(self) -> bool:
        return self._given("managed_gradient_accumulation") is not False

    def steps_per_print(self) -> int | None:
        return self._config.resolved.get("steps_per_print")

    def wall_clock_breakdown(self) -> bool:
        return bool(self._config.resolved.get("wall_clock_breakdown"))

    def sparse_gradients_enabled(self) -> bool:
        return bool(self._config.resolved.get("sparse_gradients"))

    def dataloader_drop_last(self) -> bool:
        return bool(self._config.resolved.get("dataloader_drop_last"))

    def curriculum_enabled_legacy(self) -> bool:
        return bool(self._given("curriculum_learning", "enabled"))

    def curriculum_learning_enabled(self) -> bool:
        path = "data_efficiency", "data_sampling", "curriculum_learning"
        return all(self._given(*path[:depth], "enabled") for depth in (1, 2, 3))

    def optimizer_name(self) -> Any:
        return self._given("optimizer", "type")

    def optimizer_params(self) -> Any:
        return self._given("optimizer", "params")

    def scheduler_name(self) -> Any:
        return self._given("scheduler", "type")

    def scheduler_params(self) -> Any:
        return self._given("scheduler", "params")

    def _given(self, *keys: str) -> Any:
        value: Any = self._config._param_dict
        for key in keys:
            value = value.get(key) if isinstance(value, dict) else None
        return value
