"""Runs clang-tidy on each source file by itself, with the flags of the build. Headers are checked with their users.

LibTorch is parsed once, into a precompiled header. A file is skipped if it has passed before with the same includes,
flags and checks.

usage: tidy.py FOLDER_FOR_PASSED_FILES FILE...
"""

import hashlib
import json
import os
import re
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from includes import closure_of, libtorch_headers_of

ROOT = Path.cwd()
PRECOMPILED = Path("build/lint")

# What goes into each precompiled header.
COMMON = ["algorithm", "filesystem", "functional", "map", "memory", "optional", "span", "sstream", "string", "vector"]
TENSORS = [*COMMON, "nlohmann/json.hpp", "ATen/core/Tensor.h"]
HEADERS = {"common": COMMON, "tensors": TENSORS, "torch": [*TENSORS, "torch/torch.h"]}


def ask_compiler(flag: str) -> str:
    return subprocess.check_output([os.environ["CC"], flag], text=True).strip()


SYSTEM = [
    f"--sysroot={ask_compiler('-print-sysroot')}",
    f"--gcc-install-dir={Path(ask_compiler('-print-libgcc-file-name')).parent}",
]
# A precompiled header fits only files with the same language options, so all C++ gets these.
CXX = ["-std=gnu++20", "-fPIC", "-fopenmp-simd", "-DNDEBUG", *SYSTEM]
WARNINGS = ["-Wno-sign-conversion", "-Wno-c2y-extensions"]


def flags_in(command: str) -> list[str]:
    """Its macros, warnings and include folders, and the standard if it is C's."""
    words = shlex.split(command.replace("-isystem ", "-isystem"))
    return [word for word in words if re.match(r"-(D|I|W|isystem|std=[a-z]+(99|11))", word)]


def flags_by_source() -> dict[Path, list[str]]:
    """A unity file's flags go to the sources that it includes."""
    flags = {}
    for entry in json.loads(Path("build/compile_commands.json").read_text()):
        file = Path(entry["file"])
        included = re.findall(r'^#include "(.+\.cpp)"', file.read_text(), re.MULTILINE)
        for source in [file, *(file.parent / name for name in included)]:
            flags[Path(os.path.relpath(source, ROOT))] = flags_in(entry["command"])
    return flags


def precompiled_header_for(file: Path) -> str:
    headers = libtorch_headers_of(file)
    return "torch" if any(name.startswith("torch/") for name in headers) else "tensors" if headers else "common"


def precompile(name: str, flags: list[str]) -> None:
    PRECOMPILED.mkdir(exist_ok=True)
    header = PRECOMPILED / f"{name}.hpp"
    header.write_text("#pragma clang system_header\n" + "".join(f"#include <{one}>\n" for one in HEADERS[name]))
    folders = [flag for flag in flags if flag.startswith("-isystem")]
    command = ["clang++-22", "--no-default-config", *CXX, *folders, "-w", "-fpch-instantiate-templates"]
    subprocess.run([*command, "-x", "c++-header", header, "-o", header.with_suffix(".pch")], check=True)


def arguments_for(file: Path, flags: list[str], cuda: str) -> list[str]:
    if file.suffix == ".c":
        return ["--exclude-header-filter=^$", "--", *flags, *SYSTEM, *WARNINGS]
    if file.suffix == ".cu":
        folders = [f"-I{ROOT / folder}" for folder in ("sdk", "sdk/include", "plugins")]
        language = ["-x", "cuda", "--cuda-host-only", f"--cuda-path={cuda}", "-Wno-unknown-cuda-version", "-std=c++20"]
        return ["--", *language, *folders, *SYSTEM, *WARNINGS]
    return ["--", *flags, *CXX, *WARNINGS, "-include-pch", str(PRECOMPILED / f"{precompiled_header_for(file)}.pch")]


def stamp_of(file: Path, arguments: list[str]) -> str:
    digest = hashlib.sha256(f"{file} {arguments}".replace(str(ROOT), "").encode())
    for one in [Path(".clang-tidy"), Path("tests/.clang-tidy"), Path(__file__), *sorted(closure_of(file))]:
        digest.update(one.read_bytes())
    return digest.hexdigest()[:32]


def passes(file: Path, arguments: list[str], stamp: Path) -> bool:
    result = subprocess.run(["clang-tidy", "--quiet", file, *arguments], capture_output=True, text=True)
    if result.returncode == 0:
        stamp.touch()
    else:
        print(result.stdout + result.stderr, flush=True)
    return result.returncode == 0


def main() -> None:
    passed = Path(sys.argv[1])
    passed.mkdir(parents=True, exist_ok=True)
    flags = flags_by_source()
    cuda = re.findall(r"^CUDAToolkit_BIN_DIR:PATH=(.*)/bin$", Path("build/CMakeCache.txt").read_text(), re.MULTILINE)
    if any(file.suffix == ".cu" for file in flags):
        flags[Path("sdk/examples/optimizer.cu")] = []

    jobs = []
    for file in sorted(Path(name) for name in sys.argv[2:] if name.endswith((".c", ".cpp", ".cu"))):
        if file not in flags:
            print(f"{file} is not checked, since this machine lacks what builds it")
            continue
        arguments = arguments_for(file, flags[file], "".join(cuda))
        stamp = passed / stamp_of(file, arguments)
        if not stamp.exists():
            jobs.append((file, arguments, stamp))

    headers = {precompiled_header_for(file): flags[file] for file, _, _ in jobs if file.suffix == ".cpp"}
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        list(pool.map(precompile, headers, headers.values()))
        results = list(pool.map(lambda job: passes(*job), jobs))
    sys.exit(0 if all(results) else f"clang-tidy fails on {results.count(False)} files")


if __name__ == "__main__":
    main()
