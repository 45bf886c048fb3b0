"""Microbenchmarks: optimizers, all-reduce, MoE, sparse embeddings, start-up, and the machine's limits."""

import re
import subprocess
import tempfile
import time
from collections import defaultdict
from functools import partial
from pathlib import Path
from statistics import median

from allocators import Trials
from runs import (
    BUILD,
    DRAWBAR,
    median_and_range,
    print_progress,
    print_table,
    results_in,
    run_peer,
    run_program,
)

ELEMENTS = 64 << 20
# The bytes that a bf16 Adam step moves for each element, by compute dtype. In fp32 it also writes a copy of the weight.
ADAM_BYTES = {"bf16": 30, "fp32": 34}
# The table's rows, as {key of the result: label}. A group's later rows are also given as a ratio to its first.
ROW_GROUPS = [
    {"bandwidth, GB/s": "memory bandwidth, GB/s"},
    {"fp32 products, GFLOP/s": "fp32 matmul, GFLOP/s"},
    {"bf16 products, GFLOP/s": "bf16 matmul, GFLOP/s"},
    {
        "Adam, ms": "Adam, ms",
        "Adam's lower bound, ms": "its bytes at the memory bandwidth",
        "peer: DeepSpeedCPUAdam": "DeepSpeed's CPUAdam",
        "Adam without a master, ms": "without a master",
        "AdamW8bit, ms": "AdamW8bit",
        "Lamb, ms": "Lamb",
        "scaled basic optimizer, ms": "the SDK's basic optimizer",
    },
    *(
        {f"{name}, ms": f"{name}, ms", f"peer: {name}": reference}
        for name, reference in (
            ("Adafactor", "torch.optim.Adafactor"),
            ("ScheduleFreeAdamW", "the package schedulefree"),
            ("Prodigy", "the package prodigyopt"),
        )
    ),
    {
        "one tensor as large, ms": "Adam on one tensor of 7,680,000, ms",
        "10,000 tensors of 768, ms": "on 10,000 tensors of 768",
    },
    *(
        {f"shm at {size}, us": f"`shm` all-reduce of {size}, µs", f"MPI at {size}, us": "MPI"}
        for size in ("64 B", "1 MiB", "64 MiB")
    ),
    {
        "MoE forward and backward": "MoE forward and backward, ms",
        "the experts' arithmetic alone": "its experts alone",
        "DeepSpeed: MoE forward and backward": "DeepSpeed",
    },
    {
        "sparse step": "sparse embedding step, ms",
        "sparse step on a tenth of the rows": "with a tenth of the table",
        "DeepSpeed: sparse step": "DeepSpeed",
    },
    {"start to first step, ms": "start to first step, ms"},
]


def start_ms() -> float:
    """Returns the milliseconds from starting `drawbar train` until the first step's metrics are written."""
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


def measure_limits(precision: str, with_bandwidth: bool) -> dict[str, float]:
    """Runs the programs that find the machine's rate of matmuls and its bandwidth. They also time other parts."""
    results = run_program("optimizer", BUILD / "examples", ranks=1) if with_bandwidth else {}
    return results | run_program("layers", precision)


def measure_own(precision: str) -> dict[str, float]:
    results = measure_limits(precision, with_bandwidth=True)
    moved = ADAM_BYTES[precision]
    results["Adam's lower bound, ms"] = 1e-6 * moved * ELEMENTS / results["bandwidth, GB/s"]
    # The SDK's example has one state tensor to Adam's two, so it moves 8 bytes an element less.
    results["scaled basic optimizer, ms"] = results["basic optimizer, ms"] * moved / (moved - 8)
    results["start to first step, ms"] = start_ms()
    if DRAWBAR.with_name("bench_all_reduce").exists():
        results |= run_program("all_reduce")
    return results


def peer_layers(peers: Path, precision: str, preload: str) -> dict[str, float]:
    layers = results_in(run_peer(peers / "layers.py", [precision], preload=preload))
    return {f"DeepSpeed: {name}": value for name, value in layers.items()}


def peer_optimizers(peers: Path, preload: str) -> dict[str, float]:
    output = run_peer(peers / "optimizer_time.py", [], ranks=1, preload=preload)
    return {f"peer: {name}": float(ms) for name, ms in re.findall(r"(\w+): .*write-back (\d+) ms", output)}


def measure(precision: str, peers: Path | None, repeats: int) -> dict[str, list[float]]:
    programs = []
    if peers:
        programs.append(Trials("the peer's layers", partial(peer_layers, peers, precision)))
        programs.append(Trials("the peers' optimizers", partial(peer_optimizers, peers)))
    results: dict[str, list[float]] = defaultdict(list)
    for repeat in range(repeats):
        print_progress(f"timing the parts: run {repeat + 1} of {repeats}")
        for name, value in measure_own(precision).items():
            results[name].append(value)
        for trials in programs:
            trials.repeat()
    return results | {name: trials.values(name) for trials in programs for name in trials.figures()}


def report(results: dict[str, list[float]]) -> None:
    rows = []
    for group in ROW_GROUPS:
        keys = [key for key in group if key in results]
        if not keys:
            continue
        first, *others = keys
        rows.append([f"**{group[first]}**", median_and_range(results[first]), ""])
        for key in others:
            rows.append(
                [group[key], median_and_range(results[key]), f"{median(results[key]) / median(results[first]):.2f}"]
            )
    print_table(["Part", "Value", "Ratio to the bold row above"], rows)
