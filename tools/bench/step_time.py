"""Times a training step of Drawbar and of DeepSpeed in turn: ZeRO-2 on 2 ranks, the same model, data and optimizer.

Run it with a Python that has the peers' packages (docs/performance.md), on an otherwise idle machine.
"""

import argparse
import json
import statistics
from pathlib import Path

from runs import RANKS, WORKLOADS, describe_machine, fastest_type, run_peer, spread, time_step


def time_deepspeed(workload: str, dtype: str, peers: Path) -> float:
    arguments = ["zero2", workload, dtype, str(RANKS), str(WORKLOADS[workload][1])]
    output = run_peer(peers / "step_time.py", arguments)
    return float(json.loads(output.rpartition("RESULT ")[2].splitlines()[0])["step_ms"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peers", type=Path, help="the folder with the peers' step_time.py")
    parser.add_argument("text", type=Path, help="the text that the peers train on")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=["small", "medium"])
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()

    dtype = fastest_type()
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
