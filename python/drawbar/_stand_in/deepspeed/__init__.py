"""Drawbar's stand-in for DeepSpeed. It can be imported only under `drawbar as-deepspeed`; see docs/deepspeed.md."""

import importlib.util
import sys
from pathlib import Path

if importlib.util.find_spec("drawbar") is None:
    sys.path.append(str(Path(__file__).parents[3]))

from drawbar._deepspeed.modules import install

install(sys.modules[__name__])
