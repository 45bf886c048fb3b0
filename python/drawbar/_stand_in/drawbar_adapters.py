"""Adapts modules of Accelerate and transformers as they are imported, where they have no extension point.

Every Python process under `drawbar as-deepspeed` loads this file, so no adapter imports torch or Drawbar.
"""

import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder
from typing import Any

from drawbar_auto_stage import adapt_plugin
from drawbar_client_saves import adapt_accelerator, adapt_trainer, adapt_trainer_utils
from drawbar_cpu_ranks import adapt_accelerate, adapt_training_arguments

_ADAPTERS: dict[str, Callable[[Any], None]] = {
    "accelerate.utils.dataclasses": adapt_plugin,
    "accelerate.state": adapt_accelerate,
    "accelerate.accelerator": adapt_accelerator,
    "transformers.training_args": adapt_training_arguments,
    "transformers.trainer_utils": adapt_trainer_utils,
    "transformers.trainer": adapt_trainer,
}


class _AdaptingFinder:
    @staticmethod
    def find_spec(name: str, path: Sequence[str] | None = None, *_: object) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name in _ADAPTERS else None
        if spec and spec.loader:
            execute = spec.loader.exec_module

            def execute_and_adapt(module: Any) -> None:
                execute(module)
                _ADAPTERS[name](module)

            vars(spec.loader)["exec_module"] = execute_and_adapt
        return spec


sys.meta_path.insert(0, _AdaptingFinder())
for _name in filter(sys.modules.__contains__, _ADAPTERS):
    _ADAPTERS[_name](sys.modules[_name])
