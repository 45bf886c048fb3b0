"""Installs Drawbar from its git URL in fresh venvs, each with some of DeepSpeed's clients, and trains in them."""

import argparse
import fcntl
import functools
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

HERE = Path(__file__).resolve().parent
UV = Path(sys.executable).with_name("uv")


class Venv(NamedTuple):
    """Three space-separated lists: the requirements to install, the jobs of check.py, and the packages for drift.py."""

    requirements: str
    jobs: str
    packages: str


HUGGING_FACE = "transformers accelerate trl peft"
VENVS = {
    "newest": Venv(f"torch lightning {HUGGING_FACE}", "trainer sft lora lightning", f"{HUGGING_FACE} lightning"),
    "pinned": Venv("torch==2.10.* transformers==4.57.* accelerate trl peft", "trainer sft", "transformers"),
    "llamafactory": Venv("llamafactory", "llamafactory", f"llamafactory {HUGGING_FACE}"),
    # ms-swift 4.6 cannot be imported beside torch 2.16, which has no torch.jit.script.
    "swift": Venv("ms-swift torch==2.10.*", "swift", f"swift {HUGGING_FACE}"),
    "sentence-transformers": Venv("sentence-transformers[train]", "embeddings", "sentence_transformers"),
}
SHOWN_VERSIONS = {"torch", "lightning", "llamafactory", "ms-swift", "sentence-transformers", *HUGGING_FACE.split()}


def install(python: Path, *requirements: str | Path) -> None:
    subprocess.run([UV, "pip", "install", "--quiet", "--python", python, *requirements], check=True)


def make_venv(folder: Path, *requirements: str) -> Path:
    """Creates a venv with the requirements installed, and returns the path of its Python."""
    subprocess.run([UV, "venv", "--quiet", "--clear", "--python", sys.executable, folder], check=True)
    install(folder / "bin/python", *requirements)
    return folder / "bin/python"


def versions_in(python: Path) -> dict[str, str]:
    listing = subprocess.check_output([UV, "pip", "list", "--quiet", "--format=json", "--python", python])
    return {package["name"]: package["version"] for package in json.loads(listing)}


@functools.cache
def build_wheel(url: str, torch: str, folder: Path) -> Path:
    """Builds as `pip install URL` does. The venv is always in one place, since ccache knows headers by their paths."""
    print(f"Building a wheel for torch {torch} from {url}", flush=True)
    venv = folder / f"build-torch-{torch}"
    python = make_venv(venv, f"torch=={torch}", "pip")
    # pip clones into a folder with a random name. These settings keep that name out of the paths that ccache sees.
    settings = ["build-dir=build", "cmake.define.CMAKE_UNITY_BUILD_RELOCATABLE=ON"]
    settings += [f"cmake.define.CMAKE_{language}_COMPILER_LAUNCHER=ccache" for language in ("C", "CXX")]
    # The jobs run on CPUs, and the kernels would take minutes.
    settings += ["cmake.define.DRAWBAR_CUDA=OFF"]
    pip = [str(python), "-m", "pip", "wheel", "--quiet", "--no-deps", "--no-cache-dir", f"--wheel-dir={venv}", url]
    with tempfile.TemporaryDirectory() as scratch:
        environment = os.environ | {"TMPDIR": scratch, "CCACHE_BASEDIR": scratch}
        subprocess.run([*pip, *(f"--config-settings={setting}" for setting in settings)], env=environment, check=True)
    return next(venv.glob("drawbar-*.whl"))


def passes(name: str, url: str, folder: Path) -> bool:
    venv = VENVS[name]
    python = make_venv(folder / name, *venv.requirements.split())
    versions = versions_in(python)
    print(", ".join(f"{package} {versions[package]}" for package in sorted(SHOWN_VERSIONS & set(versions))), flush=True)
    install(python, build_wheel(url, versions["torch"], folder))
    # The bytecode cache outlives the venv, which saves most of a first import's time.
    isolated = [str(python), "-E", "-X", f"pycache_prefix={folder / 'pycache'}"]
    drift = subprocess.run([*isolated, HERE / "drift.py", *venv.packages.split()], check=False)
    # subprocess.run would kill check.py on Ctrl-C, before that has ended the ranks.
    with subprocess.Popen([*isolated, HERE / "check.py", *venv.jobs.split()]) as jobs:
        return jobs.wait() == 0 and drift.returncode == 0


def main() -> int:
    parser = argparse.ArgumentParser(prog="tools/dev clients", description=__doc__)
    parser.add_argument("venvs", nargs="*", metavar="VENV", help=f"any of {', '.join(VENVS)}; all by default")
    parser.add_argument("--url", default=f"git+{HERE.parents[1].as_uri()}", help="by default this checkout's HEAD")
    parser.add_argument("--folder", type=Path, required=True, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if unknown := [name for name in args.venvs if name not in VENVS]:
        parser.error(f"there is no venv {unknown[0]}; choose from {', '.join(VENVS)}")

    args.folder.mkdir(parents=True, exist_ok=True)
    failed = []
    with (args.folder / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        for name in args.venvs or VENVS:
            print(f"== {name}", flush=True)
            began = time.monotonic()
            try:
                is_sound = passes(name, args.url, args.folder)
            except subprocess.CalledProcessError as error:
                print(f"error: `{' '.join(map(str, error.cmd))}` failed", flush=True)
                is_sound = False
            print(f"{name} {'passed' if is_sound else 'FAILED'} in {time.monotonic() - began:.0f} s\n", flush=True)
            failed += [] if is_sound else [name]
    print(f"FAILED: {', '.join(failed)}. The venvs are in {args.folder}." if failed else "All passed.")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main())
