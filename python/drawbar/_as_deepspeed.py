"""What `drawbar as-deepspeed` does, for a process that is already running."""

import importlib
import os
import sys
from pathlib import Path

from drawbar._errors import Error

STAND_IN = Path(__file__).parent / "_stand_in"


def as_deepspeed() -> None:
    """From now on, `import deepspeed` gives Drawbar's stand-in, in this process and its children."""
    if "deepspeed" in sys.modules:
        if hasattr(sys.modules["deepspeed"], "__drawbar_version__"):
            return
        raise Error("DeepSpeed itself has been imported; call drawbar.as_deepspeed() first, in a new process")
    sys.path.insert(0, str(STAND_IN))
    for variable, folder in ("PYTHONPATH", STAND_IN), ("PATH", STAND_IN / "bin"):
        os.environ[variable] = os.pathsep.join(filter(None, [str(folder), os.environ.get(variable)]))
    os.environ["DRAWBAR_PYTHON"] = sys.executable
    importlib.import_module("drawbar_adapters")
    importlib.import_module("deepspeed")
