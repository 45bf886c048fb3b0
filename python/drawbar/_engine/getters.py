"""The engine's methods that only read its config, under DeepSpeed's names."""

from typing import Any

import torch

from drawbar._config.resolved import TYPES, DeepSpeedConfig


class ConfigGetters:
    _config: DeepSpeedConfig

    def train_batch_size(self) -> int:
        return int(self._config.train_batch_size)

    def train_micro_batch_size_per_gpu(self) -> int:
        return int(self._config.train_micro_batch_size_per_gpu)

    def gradient_accumulation_steps(self) -> int:
        return int(self._config.gradient_accumulation_steps)

    def get_batch_info(self) -> tuple[int, int, int]:
        return self.train_batch_size(), self.train_micro_batch_size_per_gpu(), self.gradient_accumulation_steps()

    def managed_gradient_accumulation(self) -> bool:
        return bool(self._config.get("managed_gradient_accumulation", True))

    def gradient_clipping(self) -> float:
        return float(self._config.gradient_clipping)

    def zero_optimization(self) -> bool:
        return self._config.zero_enabled

    def zero_optimization_stage(self) -> int:
        return self._config.zero_optimization_stage

    def zero_optimization_partition_gradients(self) -> bool:
        return self.zero_optimization_stage() >= 2

    def zero_optimization_partition_weights(self) -> bool:
        return self.zero_optimization_stage() == 3

    def zero_gather_16bit_weights_on_model_save(self) -> bool:
        return bool(self._config.get("zero_optimization.stage3_gather_16bit_weights_on_model_save"))

    def zero_offload_optimizer(self) -> Any:
        return self._config.zero_config.offload_optimizer

    def zero_offload_param(self) -> Any:
        return self._config.zero_config.offload_param

    def fp16_enabled(self) -> bool:
        return self._config.fp16_enabled

    def bfloat16_enabled(self) -> bool:
        return self._config.bfloat16_enabled

    def torch_autocast_enabled(self) -> bool:
        return self.torch_autocast_dtype() is not None

    def torch_autocast_dtype(self) -> torch.dtype | None:
        return TYPES.get(self._config.get("torch_autocast.dtype"))

    def dynamic_loss_scale(self) -> bool:
        return bool(self._config.get("precision.params.loss_scale") == 0)

    def get_data_types(self) -> tuple[torch.dtype, torch.dtype]:
        """Returns the dtypes of the weights, and of the gradients that are summed over micro-batches."""
        weight = self._config.cast_type() or torch.float32
        return weight, TYPES.get(self._config.get("precision.params.accumulation"), weight)

    def steps_per_print(self) -> int | None:
        return int(self._config.get("steps_per_print", 0)) or None

    def wall_clock_breakdown(self) -> bool:
        return bool(self._config.get("wall_clock_breakdown"))

    def sparse_gradients_enabled(self) -> bool:
        return bool(self._config.sparse_gradients)

    def dataloader_drop_last(self) -> bool:
        return bool(self._config.dataloader_drop_last)

    def curriculum_enabled_legacy(self) -> bool:
        return bool(self._config.get("curriculum_learning.enabled"))

    def curriculum_learning_enabled(self) -> bool:
        return bool(self._config.get("data_efficiency.enabled"))

    def optimizer_name(self) -> Any:
        return self._as_written("optimizer", "type")

    def optimizer_params(self) -> Any:
        return self._as_written("optimizer", "params")

    def scheduler_name(self) -> Any:
        return self._as_written("scheduler", "type")

    def scheduler_params(self) -> Any:
        return self._as_written("scheduler", "params")

    def _as_written(self, block: str, key: str) -> Any:
        written = self._config._param_dict.get(block)
        return written.get(key) if isinstance(written, dict) else None
