"""Finds the torch that the package is built for. Run, it prints what CMake needs. Imported, it pins that torch."""

import importlib.metadata
import importlib.util
import json
import runpy
import subprocess
import sys
import sysconfig
from pathlib import Path
from typing import Any


def describe() -> dict[str, str]:
    spec = importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        sys.exit(f"{sys.executable} has no torch to build for; install it first, and with uv add --no-build-isolation")
    torch = Path(spec.origin).parent
    # conda keeps the headers outside the package.
    headers = torch / "include" if (torch / "include/ATen").is_dir() else torch.parents[3] / "include"
    own_pybind11 = torch / "include" if (torch / "include/pybind11").is_dir() else torch.parent / "pybind11/include"
    return {
        "torch_release": ".".join(importlib.metadata.version("torch").split(".")[:2]),
        "torch_cuda": (runpy.run_path(str(torch / "version.py")).get("cuda") or "").partition(".")[0],
        "torch_headers": str(headers),
        "torch_libraries": str(torch / "lib"),
        "pybind11_headers": str(own_pybind11),
        "nccl_folder": str(torch.parent / "nvidia/nccl"),
        "python_headers": sysconfig.get_path("include"),
        "module_suffix": sysconfig.get_config_var("EXT_SUFFIX"),
    }


def dynamic_metadata(settings: object, project: object) -> dict[str, Any]:
    """For scikit-build-core. pip hides the user's packages from a build through variables, which -E ignores."""
    result = subprocess.run([sys.executable, "-E", __file__], stdout=subprocess.PIPE, check=False)
    if result.returncode != 0:
        sys.exit(1)
    return {"dependencies": [f"torch=={json.loads(result.stdout)['torch_release']}.*"]}


if __name__ == "__main__":
    print(json.dumps(describe()))
