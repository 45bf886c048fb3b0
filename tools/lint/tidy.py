"""Runs clang-tidy on all sources, with the flags of the build. Headers are checked with the files that include them.

Parsing LibTorch is most of the work, so files that the build compiles as one are checked as one too. They are pasted
together, not included, since some checks look only at the main file. What has passed before is skipped.

usage: tidy.py FOLDER_FOR_PASSED_FILES FILE...
"""

import hashlib
import json
import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from includes import closure_of

ROOT = Path.cwd()
PASTED = Path("build/lint")
SETTINGS = [Path(".clang-tidy"), Path("tests/.clang-tidy"), Path(__file__)]

# The files that are built only where a library or nvcc is found.
OPTIONAL = r"/(cuda|fused|gpu|mpi|nccl|simulated_gpu)/|\.cuh?$|/all_reduce\.cpp$"


def ask_compiler(flag: str) -> str:
    return subprocess.check_output([os.environ["CC"], flag], text=True).strip()


CLANG_FLAGS = [
    f"--sysroot={ask_compiler('-print-sysroot')}",
    f"--gcc-install-dir={Path(ask_compiler('-print-libgcc-file-name')).parent}",
    "-Wno-sign-conversion",
    "-Wno-c2y-extensions",
]


@dataclass
class Job:
    sources: list[Path]
    flags: list[str]

    def inputs(self) -> list[Path]:
        return sorted({file for source in self.sources for file in closure_of(source)})

    def stamp(self) -> str:
        digest = hashlib.sha256(str(self).replace(str(ROOT), "").encode())
        for file in SETTINGS + self.inputs():
            digest.update(file.read_bytes())
        return digest.hexdigest()[:32]


def cuda_flags() -> list[str]:
    cache = Path("build/CMakeCache.txt").read_text()
    toolkit = re.findall(r"^CUDAToolkit_BIN_DIR:PATH=(.*)/bin$", cache, re.MULTILINE)[0]
    folders = [f"-I{ROOT / folder}" for folder in ("sdk", "sdk/include", "plugins")]
    return ["-xcuda", "--cuda-host-only", f"--cuda-path={toolkit}", "-Wno-unknown-cuda-version", "-std=c++20", *folders]


def jobs_of_the_build() -> Iterator[Job]:
    for entry in json.loads(Path("build/compile_commands.json").read_text()):
        file = Path(os.path.relpath(entry["file"]))
        if file.suffix == ".cu":
            yield from (Job([one], cuda_flags()) for one in (file, Path("sdk/examples/optimizer.cu")))
            continue
        words = shlex.split(entry["command"].replace("-isystem ", "-isystem"))
        flags = [word for word in words if word.startswith(("-D", "-I", "-W", "-isystem", "-std", "-fopenmp"))]
        if "Unity" in file.parts:
            included = re.findall(r'^#include "(.+)"', file.read_text(), re.MULTILINE)
            yield Job([Path(os.path.relpath(name)) for name in included], flags)
        elif file.is_relative_to("build/tests/simulated_gpu/kernels"):
            yield Job([Path("tests/simulated_gpu/kernels/cuda/launch.cuh")], ["-xc++-header", *flags])
        else:
            yield Job([file], flags)


def paste(sources: list[Path], into: Path) -> list[str]:
    """Returns where each line came from. An include is left out if an earlier file has had it."""
    lines: list[str] = []
    places = []
    for source in sources:
        earlier = {line for line in lines if line.startswith("#include")}
        for number, line in enumerate(source.read_text().splitlines(), 1):
            lines.append("" if line in earlier else line)
            places.append(f"{source}:{number}")
    into.write_text("\n".join(lines) + "\n")
    return places


def passes(passed: Path, job: Job) -> bool:
    stamp = passed / job.stamp()
    if stamp.exists():
        return True
    file, places = job.sources[0], []
    if len(job.sources) > 1:
        file = PASTED / ("tests" if file.is_relative_to("tests") else "") / (stamp.name + file.suffix)
        places = paste(job.sources, file)
    options = ["--quiet", *(["--exclude-header-filter=^$"] if file.suffix == ".c" else [])]
    folders = [f"-iquote{ROOT / folder}" for folder in {source.parent for source in job.sources}]
    command = ["clang-tidy", str(file), *options, "--", *job.flags, *folders, *CLANG_FLAGS]
    result = subprocess.run(command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    if result.returncode != 0:
        print(re.sub(rf"\S*{stamp.name}\.\w+:(\d+)", lambda line: places[int(line[1]) - 1], result.stdout), flush=True)
        return False
    stamp.touch()
    return True


def main() -> None:
    passed = Path(sys.argv[1])
    passed.mkdir(parents=True, exist_ok=True)
    shutil.rmtree(PASTED, ignore_errors=True)
    (PASTED / "tests").mkdir(parents=True)
    shutil.copy("tests/.clang-tidy", PASTED / "tests")

    jobs = list({str(job): job for job in jobs_of_the_build()}.values())
    checked = {file for job in jobs for file in job.inputs()}
    unchecked = sorted(name for name in sys.argv[2:] if Path(name) not in checked)
    if unused := [name for name in unchecked if not re.search(OPTIONAL, name)]:
        sys.exit(f"No target builds these, so add them to one or remove them: {' '.join(unused)}")
    if unchecked:
        print(f"{len(unchecked)} files are not checked, since this machine lacks CUDA, NCCL, MPI or oneDNN")
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        results = list(pool.map(partial(passes, passed), jobs))
    sys.exit(0 if all(results) else "clang-tidy has found faults")


if __name__ == "__main__":
    main()
