"""Times the MoE layer and a sparse embedding step in Drawbar and in DeepSpeed in turn, on 2 ranks.

Run it after `tools/dev test`, with a Python that has the peers' packages (docs/performance.md).
"""

import argparse
import re
import statistics
from collections import defaultdict
from pathlib import Path

from runs import DRAWBAR, RANKS, describe_machine, fastest_type, output_of, run_peer, spread


def collect(output: str, times: dict[str, list[float]]) -> None:
    for name, milliseconds in re.findall(r"RESULT (.*): ([\d.]+)", output):
        times[name].append(float(milliseconds))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peers", type=Path, help="the folder with the peers' layers.py")
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()

    dtype = fastest_type()
    command = [str(DRAWBAR), "launch", f"--ranks={RANKS}", "--", str(DRAWBAR.with_name("bench_layers")), dtype]
    ours: dict[str, list[float]] = defaultdict(list)
    theirs: dict[str, list[float]] = defaultdict(list)
    for _ in range(args.repeats):
        collect(output_of(command), ours)
        collect(run_peer(args.peers / "layers.py", [dtype]), theirs)
    print(f"{describe_machine()}, {dtype}\n")
    print("| Work | Drawbar, ms | DeepSpeed, ms | Ratio |\n|---|---|---|---|")
    for name, times in ours.items():
        peer = theirs.get(name)
        comparison = f"{spread(peer)} | {statistics.median(peer) / statistics.median(times):.2f}" if peer else " | "
        print(f"| {name} | {spread(times)} | {comparison} |")


if __name__ == "__main__":
    main()
