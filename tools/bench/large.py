"""Measures a Llama of 1.1 billion parameters at ZeRO-3: its memory, beside the estimate, and its update on NVMe.

It needs about 20 GB of memory, and as much on the disk. docs/performance.md has the method.
"""

import argparse
import mmap
import os
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

from allocators import Trials
from llama import LLAMAS, LORA
from llama import run as run_llama
from runs import BUILD, PEERS, RANKS, adamw_config, describe_machine, print_progress, print_table

MODEL = "llama-1b"
TIMED_STEPS = 3
FILES = f"global_step{TIMED_STEPS + 2}/frozen-*", f"global_step{TIMED_STEPS + 2}/rank-*"
# `step` reads the gradient twice, reads and writes the master and two moments, and writes the weight.
UPDATE_BYTES = 30


def disk_rate(folder: Path) -> float:
    """Measures the disk's best rate of direct I/O, half reads and half writes, at the ranks' total queue depth."""
    threads, block, blocks = 8 * RANKS, 1 << 20, 512
    with tempfile.TemporaryFile(dir=folder) as named, ThreadPoolExecutor(threads) as pool:
        file = os.open(f"/proc/self/fd/{named.fileno()}", os.O_RDWR | os.O_DIRECT)

        def work(thread: int, reads: bool) -> None:
            memory = mmap.mmap(-1, block)
            memory.write(os.urandom(block))
            for number in range(thread * blocks, (thread + 1) * blocks):
                (os.preadv if reads and number % 2 == thread % 2 else os.pwritev)(file, [memory], number * block)

        seconds = []
        for reads in False, *[True] * 5:
            began = time.perf_counter()
            list(pool.map(work, range(threads), [reads] * threads))
            seconds.append(time.perf_counter() - began)
        os.close(file)
    return threads * block * blocks / min(seconds[1:])


def estimate(workload: str, precision: str, keys: dict[str, Any]) -> tuple[Any, int]:
    """Returns Drawbar's memory estimate for the workload, and its number of parameters."""
    import torch
    from llama_step import make_model

    import drawbar

    llama = LLAMAS[MODEL]
    with torch.device("meta"):
        model = make_model(llama["config"], workload, None)
    tokens = torch.zeros(llama["batch"] // RANKS, llama["context"], dtype=torch.long)
    config = adamw_config(llama["batch"], 3, precision=precision) | keys
    found = drawbar.estimate_memory(model, config, RANKS, {"input_ids": tokens, "labels": tokens})
    return found, sum(parameter.numel() for parameter in model.parameters())


def run(peers: Path, workload: str, precision: str, keys: dict[str, Any], *more: str) -> dict[str, float]:
    print_progress(f"{workload} in {precision} with {keys}")
    return run_llama(peers, workload, precision, "zero3", RANKS, keys, steps=TIMED_STEPS, more=more)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("nvme_path", type=Path)
    parser.add_argument("peers", nargs="?", type=Path, default=PEERS)
    args = parser.parse_args()
    sys.path += [str(BUILD / "python"), str(PEERS)]
    on_deepspeed = partial(run_llama, args.peers, MODEL + LORA, "fp32", "zero3", RANKS, None, steps=TIMED_STEPS)
    deepspeed = Trials(f"{MODEL}{LORA} on DeepSpeed", on_deepspeed)
    print(f"On {describe_machine()}.\n")

    with tempfile.TemporaryDirectory(dir=args.nvme_path) as folder:
        nvme = {"device": "nvme", "nvme_path": folder}
        monitor = {"csv_monitor": {"enabled": True, "output_path": folder}, "wall_clock_breakdown": True}
        offloaded = {"zero_optimization": {"stage": 3, "offload_optimizer": nvme, "offload_param": nvme}}
        small_state = {"optimizer": {"type": "AdamW8bit", "params": {"lr": 1e-4, "stochastic_rounding": True}}}
        # On a CPU without fast bf16, this has the whole model compute in fp32, and not only its matmuls.
        fastest = {"precision": {"type": "bf16", "params": {"compute": "fastest"}}}
        rows, counts = [], []
        for title, workload, precision, keys in (
            ("AdamW with both offloads", MODEL, "bf16", offloaded | monitor | fastest),
            ("8-bit AdamW without a master", MODEL, "bf16", small_state | fastest),
            ("LoRA", MODEL + LORA, "fp32", {}),
        ):
            expected, count = estimate(workload, precision, keys)
            counts.append(count)
            figures = run(args.peers, workload, precision, keys)
            own = ((int(figures["peak_mb"]) << 20) - expected.process - expected.activations) * RANKS / count
            cells = f"{figures['step_ms']:.0f}", str(figures["peak_mb"]), str(expected.total >> 20), f"{own:.1f}"
            rows.append([f"{title}, {precision}", *cells])
        deepspeed.repeat()
        least = (f"{deepspeed.values(figure)[0]:.0f}" for figure in ("step_ms", "peak_mb"))
        rows.append(["the same on DeepSpeed", *least, "", ""])
        print_table([f"`{MODEL}` at ZeRO-3", "A step, ms", "Peak MiB a rank", "Estimate", "Bytes a parameter"], rows)

        times = next(Path(folder).rglob("*elapsed_time_ms_step.csv")).read_text().splitlines()[-TIMED_STEPS:]
        seconds = median(float(line.split(",")[1]) for line in times) / 1e3
        rate, best = UPDATE_BYTES * counts[0] / seconds, disk_rate(Path(folder))
        print(f"On NVMe the update takes {seconds:.1f} s: {rate / 1e9:.2f} GB/s, of the disk's {best / 1e9:.2f}.")

        saved = run(PEERS, MODEL + LORA, "fp32", {}, f"--save={folder}/run")
        shared, last = (sum(file.stat().st_size for file in Path(folder).glob(f"run/{name}")) for name in FILES)
        print(f"LoRA's frozen weights take {shared / 1e6:.0f} MB once, and its last checkpoint {last / 1e6:.0f} MB.")
        print(f"With a checkpoint after each step, its peak is {saved['peak_mb']} MiB.")


if __name__ == "__main__":
    main()
