"""Times a step in bf16 and in fp16 against one in fp32, in turn: ZeRO-2 on 2 ranks. It needs no peer."""

import argparse
import statistics
from pathlib import Path

from runs import DEMO_TEXT, WORKLOADS, describe_machine, median_and_range, median_step_ms, run_workload


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", nargs="?", type=Path, default=DEMO_TEXT, help="text to train on")
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=["small", "medium"])
    parser.add_argument("--repeats", type=int, default=5)
    args = parser.parse_args()

    print(f"{describe_machine()}\n\n| Model | Precision | ms | Ratio to fp32 |\n|---|---|---|---|")
    for workload in args.workloads:
        times: dict[str, list[float]] = {"fp32": [], "bf16": [], "fp16": []}
        for _ in range(args.repeats):
            for precision, measured in times.items():
                measured.append(median_step_ms(run_workload(workload, precision, data=args.text)))
        for precision, measured in times.items():
            ratio = statistics.median(measured) / statistics.median(times["fp32"])
            print(f"| `{workload}` | {precision} | {median_and_range(measured)} | {ratio:.2f} |", flush=True)


if __name__ == "__main__":
    main()
