"""Has `import deepspeed` find the stand-in, even if a program puts a checkout of DeepSpeed first on sys.path."""

import importlib.util
import os
import sys
from importlib.machinery import ModuleSpec, PathFinder

FOLDER = os.path.dirname(__file__)


class StandInFinder:
    @staticmethod
    def find_spec(name: str, *_: object) -> ModuleSpec | None:
        return PathFinder.find_spec(name, [FOLDER]) if name == "deepspeed" else None


sys.meta_path.insert(0, StandInFinder())
importlib.import_module("drawbar_adapters")

# This file hides the user's own of that name, which must still run.
later = sys.path[sys.path.index(FOLDER) + 1 :] if FOLDER in sys.path else []
if (hidden := PathFinder.find_spec("sitecustomize", later)) and hidden.loader:
    sys.modules["sitecustomize"] = module = importlib.util.module_from_spec(hidden)
    hidden.loader.exec_module(module)
