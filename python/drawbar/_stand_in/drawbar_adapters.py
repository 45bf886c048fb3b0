"""Adapts modules of Accelerate, transformers and TRL as they are imported, where they have no extension point.

Every Python process under `drawbar as-deepspeed` loads this file, so no adapter imports torch or Drawbar.
"""

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any

import drawbar_auto_stage
import drawbar_client_saves
import drawbar_cpu_ranks
import drawbar_mesh_accelerate
import drawbar_mesh_trainer
import drawbar_mesh_ulysses

_ADAPTERS: dict[str, list[Callable[[Any], None]]] = {
    "accelerate.utils.dataclasses": [drawbar_auto_stage.adapt_plugin],
    "accelerate.state": [drawbar_cpu_ranks.adapt_accelerate],
    "accelerate.data_loader": [drawbar_mesh_accelerate.adapt_loaders],
    "accelerate.scheduler": [drawbar_mesh_accelerate.adapt_scheduler],
    "accelerate.accelerator": [drawbar_client_saves.adapt_accelerator, drawbar_mesh_accelerate.adapt_accelerator],
    "transformers.integrations.deepspeed": [drawbar_mesh_trainer.adapt_loading],
    "transformers.training_args": [
        drawbar_cpu_ranks.adapt_training_arguments,
        drawbar_mesh_trainer.adapt_training_arguments,
    ],
    "transformers.trainer_utils": [drawbar_client_saves.adapt_trainer_utils],
    "transformers.trainer": [
        drawbar_client_saves.adapt_trainer,
        drawbar_mesh_trainer.adapt_trainer,
        drawbar_mesh_ulysses.adapt_trainer,
    ],
    "trl.trainer.distillation_trainer": [drawbar_mesh_trainer.adapt_sampling_trainer],
    "trl.trainer.grpo_trainer": [drawbar_mesh_trainer.adapt_sampling_trainer],
    "trl.trainer.rloo_trainer": [drawbar_mesh_trainer.adapt_sampling_trainer],
}


def _adapt(name: str, module: Any) -> None:
    for adapter in _ADAPTERS[name]:
        adapter(module)


class _AdaptingFinder:
    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None = None, *_: object) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name in _ADAPTERS else None
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_adapt(module: Any) -> None:
                execute(module)
                _adapt(name, module)

            vars(spec.loader)["exec_module"] = execute_and_adapt
        return spec


sys.meta_path.insert(0, _AdaptingFinder())
for _name in filter(sys.modules.__contains__, _ADAPTERS):
    _adapt(_name, sys.modules[_name])
