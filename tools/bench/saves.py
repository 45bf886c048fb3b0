"""Measures how long a save of `llama-135m` holds up the training, and the memory that its export takes.

docs/performance.md has the method.
"""

import argparse
import json
import os
import subprocess
import tempfile
from pathlib import Path

from runs import DRAWBAR, PEERS, RANKS, describe_machine, print_progress, print_table, results_in, run_peer


def export_peak_mb(run: Path, *options: str) -> str:
    with tempfile.TemporaryDirectory(dir=run.parent) as out:
        process = subprocess.Popen([DRAWBAR, "export", run, out, *options], stderr=subprocess.DEVNULL)
        _, status, usage = os.wait4(process.pid, 0)
    return str(usage.ru_maxrss // 1024) if status == 0 else "failed"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="on the disk to measure, with 8 GB free")
    parser.add_argument("--stage", type=int, default=3)
    args = parser.parse_args()
    print(f"On {describe_machine()}.\n")
    rows = []
    for title, on_drawbar, keys in (
        ("DeepSpeed, which does not sync", False, {}),
        ("Drawbar", True, {}),
        ("Drawbar, decoupled", True, {"checkpoint": {"writer": {"decoupled": True}}}),
    ):
        print_progress(title)
        with tempfile.TemporaryDirectory(dir=args.folder) as folder:
            run, config = Path(folder, "run"), json.dumps(keys | {"zero_optimization": {"stage": args.stage}})
            found = results_in(run_peer(PEERS / "save_time.py", [str(run), str(RANKS), config], on_drawbar=on_drawbar))
            exports = export_peak_mb(run), export_peak_mb(run, "--format=deepspeed")
        times = (f"{found[name]:.2f}" for name in ("pause", "first", "step"))
        rows.append([title, *times, f"{found['peak']:.0f}", "; ".join(exports)])
    headings = ["A save, s", "The first", "A step, s", "Peak MiB a rank", "Exports' peak MiB"]
    print_table([f"`llama-135m` at ZeRO-{args.stage}", *headings], rows)


if __name__ == "__main__":
    main()
