"""Checks that includes point down the layers of docs/architecture.md, and that private headers say what they are for.

usage: include_rules.py FILE...
"""

import sys
from collections.abc import Iterator
from pathlib import Path

from includes import includes_of, libtorch_headers_of

# Each folder may include those before it.
CORE = ["core/base", "core/host", "core/tensor", "core/engine"]
LIB = [
    "lib/os",
    "lib/plugins",
    "lib/sparse",
    "lib/blocks",
    "lib/machine",
    "lib/config",
    "lib/offload",
    "lib/distributed",
    "lib/report",
    "lib/data",
    "lib/access",
    "lib/checkpoint",
    "lib/layer",
    "lib/torch",
    "lib/api",
]

# The installed headers that the core implements. The others are the library's.
CORE_HEADERS = [
    f"include/drawbar/{name}.hpp" for name in ("detail", "error", "model", "process_group", "unit", "util/log")
]

# What a tool may include beside its own folder, the installed headers and the ABI.
TOOLS = {
    "tools/train": ["tools/text", "tools/launcher"],
    "tools/launcher": ["lib/os", "lib/distributed/launcher_link.hpp", "lib/distributed/stop_signals.hpp"],
    "tools/conformance": ["core", "lib", "sdk", "tools/launcher"],
    "tools/cli": [
        "tools/train",
        "tools/text",
        "tools/launcher",
        "tools/conformance/conform.hpp",
        "lib/config/key_reference.hpp",
        "lib/os/openmp_marker.hpp",
    ],
}


def allowed_for(file: Path) -> list[str]:
    """The folders and files that it may include."""
    top, folder = file.parts[0], "/".join(file.parts[:2])
    if str(file) in CORE_HEADERS:
        # NamedTensors lists a model's layers, though the core never looks at them.
        return [*CORE_HEADERS, "include/drawbar/layer.hpp"]
    if folder in CORE:
        return ["sdk", *CORE_HEADERS, *CORE[: CORE.index(folder) + 1]]
    if folder in LIB:
        return ["sdk", "include", "core", *LIB[: LIB.index(folder) + 1]]
    if top == "plugins":
        return ["sdk", f"{folder}/common", "/".join(file.parts[:3])]
    if top == "tools":
        return ["include", "sdk/include", folder, *TOOLS.get(folder, [])]
    return {"include": ["include"], "python": ["include", "python"], "sdk": ["sdk"], "tests": ["."]}.get(top, [])


def faults_of(file: Path) -> Iterator[str]:
    allowed = allowed_for(file)
    if not allowed:
        yield "its folder is in no layer; add it to tools/lint/include_rules.py"
    for included in includes_of(file)[0]:
        if not any(included.is_relative_to(place) for place in allowed):
            yield f"it includes {included}, which is not below it; see docs/architecture.md"
    if file.parts[0] == "core":
        banned = ("torch/nn", "torch/optim") if file.parts[1] in ("tensor", "engine") else ("",)
        for header in sorted(libtorch_headers_of(file)):
            if header.startswith(banned):
                yield f"it reaches <{header}>, which this layer does without; see docs/architecture.md"
    is_private_header = file.suffix in (".h", ".hpp", ".cuh") and file.parts[0] != "include"
    if is_private_header and not file.read_text().startswith(("//", "/*")):
        yield "start it with a comment that says what it is for"


if __name__ == "__main__":
    faults = [f"{name}: {fault}" for name in sorted(sys.argv[1:]) for fault in faults_of(Path(name))]
    sys.exit("\n".join(faults) or 0)
