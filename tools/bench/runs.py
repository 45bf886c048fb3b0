"""Runs `drawbar train` for the benchmarks and cross-checks."""

import json
import os
import re
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any, NamedTuple

BUILD = Path(os.environ.get("DRAWBAR_BUILD", Path(__file__).resolve().parents[2] / "build"))
DRAWBAR = BUILD / "bin/drawbar"
DEMO_TEXT = BUILD / "share/drawbar/demo.txt"
PEERS = Path(__file__).resolve().parent / "peers"
RANKS = 2
PLAIN_RUN = ("--no-shuffle", "--no-eval")
WARM_UP_STEPS = 3


class Workload(NamedTuple):
    layers: int
    heads: int
    width: int
    context: int
    vocabulary: int
    batch: int
    timed_steps: int

    def matrix_elements(self) -> int:
        return (12 * self.layers * self.width + self.vocabulary) * self.width

    def gigaflops(self) -> float:
        """Returns a step's matmul GFLOP, with half of attention as it is causal."""
        attention = self.layers * self.width * self.context
        return 6e-9 * self.batch * self.context * (self.matrix_elements() + attention)


WORKLOADS = {
    "small": Workload(4, 4, 128, 64, 256, 12, 60),
    "medium": Workload(6, 8, 512, 128, 256, 8, 6),
    "gpt2": Workload(12, 12, 768, 128, 50257, 4, 3),
}


def output_of(command: list[str], environment: dict[str, str] | None = None) -> str:
    """The command's standard output. If it fails, exits with its messages."""
    result = subprocess.run(command, capture_output=True, text=True, env=environment, check=False)
    if result.returncode != 0:
        raise SystemExit(f"{' '.join(command)} failed:\n{result.stderr}")
    return result.stdout


def results_in(output: str) -> dict[str, float]:
    """The lines "RESULT name: number" of a benchmark's output."""
    return {name: float(value) for name, value in re.findall(r"RESULT (.*): ([\d.e+-]+)", output)}


def use_wheel(wheel: Path) -> None:
    """Installs the wheel beside the build, for the scripts that run on Drawbar from now on."""
    folder = BUILD / "bench-wheel"
    output_of([sys.executable, "-m", "pip", "install", "--no-deps", "--upgrade", f"--target={folder}", str(wheel)])
    os.environ["DRAWBAR_BENCH_PACKAGE"] = str(folder)


def run_peer(
    script: Path, arguments: list[str], ranks: int = RANKS, *, on_drawbar: bool = False, preload: str = ""
) -> str:
    # DeepSpeed compiles its operators with the ninja and the compiler of this Python's environment.
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = {**os.environ, "DS_ACCELERATOR": "cpu", "PYTHONDONTWRITEBYTECODE": "1", "PATH": path}
    environment["OMP_NUM_THREADS"] = str(max(1, len(os.sched_getaffinity(0)) // ranks))
    environment["PYTHONPATH"] = os.environ.get("DRAWBAR_BENCH_PACKAGE", str(BUILD / "python"))
    environment["LD_PRELOAD"] = preload
    prefix = [sys.executable, "-m", "drawbar", "as-deepspeed"] if on_drawbar else []
    return output_of([*prefix, sys.executable, str(script), *arguments], environment)


def step_figures(output: str) -> dict[str, float]:
    """Parses the output of a peer that has timed training steps. On dialogues it has padding and label shares too."""
    figures = json.loads(output.rpartition("RESULT ")[2].splitlines()[0])
    names = "step_ms", "peak_mb", "training_peak_mb", "loss", "padding", "labelled"
    return {name: figures[name] for name in names if name in figures}


def train(config: dict[str, Any], switches: tuple[str, ...] = PLAIN_RUN, **flags: object) -> list[dict[str, Any]]:
    """Runs `drawbar train`, and returns the metrics of each step."""
    with tempfile.TemporaryDirectory() as folder:
        config_file, metrics = Path(folder, "config.json"), Path(folder, "metrics.jsonl")
        config_file.write_text(json.dumps(config))
        options = [f"--{name}={value}" for name, value in {**flags, "metrics": metrics}.items()]
        output_of([str(DRAWBAR), "train", str(config_file), *switches, *options])
        return [json.loads(line) for line in metrics.read_text().splitlines()]


def adamw_config(batch: int, stage: int, *, precision: str = "fp32", accumulation: int = 1) -> dict[str, Any]:
    """Returns a config with the settings that the peers train with."""
    return {
        "train_batch_size": batch,
        "gradient_accumulation_steps": accumulation,
        "gradient_clipping": 1.0,
        "optimizer": {"type": "AdamW", "params": {"lr": 1e-3, "weight_decay": 0.1}},
        "precision": {"type": precision},
        "zero_optimization": {"stage": stage},
    }


def run_workload(name: str, precision: str, stage: int = 2, **flags: object) -> list[dict[str, Any]]:
    """Trains a GPT, and returns the metrics of the timed steps. Skipped steps do less work, so they are left out."""
    workload = WORKLOADS[name]
    flags = {"model": name, "ranks": RANKS, "steps": workload.timed_steps + WARM_UP_STEPS, **flags}
    metrics = train(adamw_config(workload.batch, stage, precision=precision), PLAIN_RUN, **flags)
    return [line for line in metrics[WARM_UP_STEPS:] if not line["skipped"]]


def median_step_ms(metrics: list[dict[str, Any]]) -> float:
    return statistics.median(float(line["step_ms"]) for line in metrics)


def run_program(name: str, *arguments: object, ranks: int = RANKS) -> dict[str, float]:
    """Runs one of this folder's C++ programs, and returns its results."""
    program = str(DRAWBAR.with_name(f"bench_{name}"))
    return results_in(output_of([str(DRAWBAR), "launch", f"--ranks={ranks}", "--", program, *map(str, arguments)]))


def median_and_range(values: list[float]) -> str:
    middle = statistics.median(values)
    digits = 0 if middle >= 100 else 1 if middle >= 10 else 2
    if len(values) == 1:
        return f"{middle:.{digits}f}"
    return f"{middle:.{digits}f} ({min(values):.{digits}f} to {max(values):.{digits}f})"


def print_table(header: list[str], rows: list[list[str]]) -> None:
    for cells in [header, ["---"] * len(header), *rows]:
        print("| " + " | ".join(cells) + " |")
    print(flush=True)


def print_progress(message: str) -> None:
    """Prints on standard error, so that standard output stays Markdown."""
    print(message, file=sys.stderr, flush=True)


def cpu_info(field: str) -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    return next((line.partition(":")[2].strip() for line in lines if line.startswith(field)), "")


def fastest_type() -> str:
    """Returns the dtype that `train` picks. Where that is fp32, a ratio to a peer's emulated bf16 would mislead."""
    messages = subprocess.run([DRAWBAR, "train", "--steps=1", "--no-eval"], capture_output=True, text=True, check=True)
    return "bf16" if "precision bf16" in messages.stderr else "fp32"


def describe_machine() -> str:
    return f"{cpu_info('model name')} (family {cpu_info('cpu family')}), {len(os.sched_getaffinity(0))} cores"
