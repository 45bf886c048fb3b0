"""Times a training step of Drawbar and of DeepSpeed in turn: ZeRO-2 on 2 ranks, the same model, data and optimizer.

Run it with a Python that has the peers' packages (docs/performance.md), on an otherwise idle machine.
"""

import argparse
import json
import os
import statistics
import sys
from pathlib import Path

from runs import RANKS, WORKLOADS, cpu_info, describe_machine, output_of, spread, time_step


def time_deepspeed(workload: str, dtype: str, peers: Path) -> float:
    # DeepSpeed compiles its operators with the ninja and the compiler of this Python's environment.
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    environment = {**os.environ, "DS_ACCELERATOR": "cpu", "PYTHONDONTWRITEBYTECODE": "1", "PATH": path}
    arguments = ["zero2", workload, dtype, str(RANKS), str(WORKLOADS[workload][1])]
    output = output_of([sys.executable, str(peers / "step_time.py"), *arguments], environment)
    return float(json.loads(output.rpartition("RESULT ")[2].splitlines()[0])["step_ms"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peers", type=Path, help="the folder with the peers' step_time.py")
    parser.add_argument("text", type=Path, help="the text that the peers train on")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=["small", "medium"])
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()

    # Without native bf16 the peer's bf16 is many times slower, and a ratio against it would mean nothing.
    dtype = "bf16" if "avx512_bf16" in cpu_info("flags").split() else "fp32"
    print(f"{describe_machine()}, {dtype}\n")
    print("| Model | Drawbar, ms | DeepSpeed, ms | Ratio |\n|---|---|---|---|")
    for workload in args.workloads:
        ours, theirs = [], []
        for _ in range(args.repeats):
            ours.append(time_step(workload, dtype, args.text))
            theirs.append(time_deepspeed(workload, dtype, args.peers))
        ratio = statistics.median(theirs) / statistics.median(ours)
        print(f"| `{workload}` | {spread(ours)} | {spread(theirs)} | {ratio:.2f} |", flush=True)


if __name__ == "__main__":
    main()
