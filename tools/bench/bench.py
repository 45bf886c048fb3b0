"""Runs Drawbar and its peers in turn on the same work, and prints medians, ranges and ratios as Markdown.

Without the peers, it prints Drawbar beside the machine's limits. Leave the machine otherwise idle.
"""

import argparse
import os
from pathlib import Path
from statistics import median

import parts
import steps
from runs import RANKS, WORKLOADS, describe_machine, fastest_type


def read_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="tools/dev bench", description=__doc__)
    parser.add_argument("peers", nargs="?", type=Path, help="the folder with the peers' step_time.py; it comes first")
    parser.add_argument("--models", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--plot", type=Path, help="also draw the step times into this .svg or .png file")
    args = parser.parse_args()
    if args.repeats < 1:
        parser.error("--repeats must be at least 1")
    if args.plot and not (args.peers and args.plot.parent.is_dir() and args.plot.suffix in (".svg", ".png")):
        parser.error("--plot needs the peers, and a .svg or .png file in a folder that exists")
    if args.peers:
        args.peers = args.peers.resolve()
        for name in "step_time.py", "layers.py", "kernels.py", "../data/tinyshakespeare.txt":
            if not (args.peers / name).is_file():
                parser.error(f"{args.peers / name} is missing; name the peers' folder")
    return args


def main() -> None:
    args = read_arguments()
    os.environ["CUDA_VISIBLE_DEVICES"] = ""
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:RANKS])
    os.environ.pop("OMP_NUM_THREADS", None)
    fastest = fastest_type()
    print(describe_machine() + ("" if fastest == "bf16" else ", without fast bf16"), "\n", flush=True)
    results = parts.measure(fastest, args.peers, args.repeats)
    parts.report(results)
    limits = {name: median(values) for name, values in results.items()}

    table = []
    for precision in dict.fromkeys([fastest, "fp32"]):
        weighed = args.models[-1] if precision == fastest else None
        table.append(
            [steps.hold(model, precision, args.peers, args.repeats, model == weighed) for model in args.models]
        )
        steps.report(table[-1], limits)
    steps.report_memory(table[0][-1])
    parts.report_growth(args.models, fastest)
    if args.plot:
        import plot

        plot.draw(table, args.plot)


if __name__ == "__main__":
    main()
