"""The parts of a step, each beside what its target compares it with."""

import re
import subprocess
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from statistics import median

from runs import (
    BUILD,
    DRAWBAR,
    WORKLOADS,
    median_step_ms,
    print_table,
    results_in,
    run_peer,
    run_program,
    run_workload,
    spread,
)

ADAM_GIGABYTES = 30e-9 * (64 << 20)
# Each is shown with its ratio to the first.
COMPARISONS = [
    [
        "Adam, ms",
        "Adam's bytes at the bandwidth, ms",
        "DeepSpeed's CPUAdam, ms",
        "Lamb, ms",
        "basic optimizer at Adam's bytes, ms",
    ],
    ["one tensor as large, ms", "10,000 tensors of 768, ms"],
    *([f"shm at {size}, us", f"MPI at {size}, us"] for size in ("64 B", "1 MiB", "64 MiB")),
    ["the experts' arithmetic alone", "MoE forward and backward", "DeepSpeed: MoE forward and backward"],
    ["sparse step", "sparse step on a tenth of the rows", "DeepSpeed: sparse step"],
    ["start to first step, ms"],
    ["bandwidth, GB/s"],
    ["bf16 products, GFLOP/s"],
    ["fp32 products, GFLOP/s"],
]


def start_ms() -> float:
    """From starting the command until the first step's metrics are written."""
    with tempfile.TemporaryDirectory() as folder:
        metrics = Path(folder, "metrics.jsonl")
        command = [str(DRAWBAR), "train", "--model=small", "--steps=2", "--no-eval", f"--metrics={metrics}"]
        began = time.perf_counter()
        with subprocess.Popen(command, stderr=subprocess.DEVNULL) as run:
            while not (metrics.exists() and metrics.stat().st_size):
                if run.poll():
                    raise SystemExit(f"{' '.join(command)} failed")
                time.sleep(0.005)
            return 1e3 * (time.perf_counter() - began)


def run_round(precision: str, peers: Path | None) -> dict[str, float]:
    results = run_program("optimizer", BUILD / "examples", ranks=1) | run_program("layers", precision)
    results["Adam's bytes at the bandwidth, ms"] = 1e3 * ADAM_GIGABYTES / results["bandwidth, GB/s"]
    # The SDK's example has one slot, so it moves 22 bytes an element.
    results["basic optimizer at Adam's bytes, ms"] = results["basic optimizer, ms"] * 30 / 22
    results["start to first step, ms"] = start_ms()
    if DRAWBAR.with_name("bench_all_reduce").exists():
        results |= run_program("all_reduce")
    if peers:
        layers = results_in(run_peer(peers / "layers.py", [precision]))
        results |= {f"DeepSpeed: {name}": value for name, value in layers.items()}
        adam = re.findall(r"DeepSpeedCPUAdam: .*write-back (\d+) ms", run_peer(peers / "kernels.py", [], ranks=1))
        results["DeepSpeed's CPUAdam, ms"] = float(adam[0])
    return results


def measure(precision: str, peers: Path | None, repeats: int) -> dict[str, list[float]]:
    results: dict[str, list[float]] = defaultdict(list)
    for _ in range(repeats):
        for name, value in run_round(precision, peers).items():
            results[name].append(value)
    return results


def report(results: dict[str, list[float]]) -> None:
    rows = []
    for names in COMPARISONS:
        for name in filter(results.__contains__, names):
            ratio = "" if name == names[0] else f"{median(results[name]) / median(results[names[0]]):.2f}"
            rows.append([name if "," in name else f"{name}, ms", spread(results[name]), ratio])
    print_table(["Part", "Value", "Ratio to the last row without one"], rows)


def report_growth(models: list[str], precision: str) -> None:
    rows = []
    for model in models:
        runs = [
            run_workload(model, precision, set=f"train_batch_size={times * WORKLOADS[model].batch}")
            for times in (1, 10)
        ]
        rows.append(
            [f"`{model}`", *(f"{median_step_ms(run):.0f} ms, {run[-1]['peak_rss_mb']:.0f} MiB" for run in runs)]
        )
    print_table(["A step", "At its batch", "At ten times that"], rows)
    peaks = {line["step"]: line["peak_rss_mb"] for line in run_workload("small", precision, steps=1000)}
    print("Peak MiB of `small`:", ", ".join(f"{peaks[step]:.1f} at step {step}" for step in (10, 100, 1000)), "\n")
