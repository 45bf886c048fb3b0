"""Refuses to go on with another torch than the package is built for, since LibTorch has no stable C++ ABI."""

import torch

from drawbar._build import TORCH_RELEASE

if not str(torch.__version__).startswith(TORCH_RELEASE + "."):
    raise ImportError(
        f"Drawbar is built for torch {TORCH_RELEASE}, but {torch.__version__} is installed; run `pip install "
        f"'torch=={TORCH_RELEASE}.*'`, or build Drawbar for yours with `pip install --force-reinstall --no-deps "
        "--no-cache-dir` and its source"
    )
