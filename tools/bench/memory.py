"""Measures the peak memory of a rank at each ZeRO stage, beside what `drawbar check` estimates."""

import argparse
import json
import re
import subprocess
import tempfile
import time
from pathlib import Path

from runs import DRAWBAR, PLAIN_RUN, adamw_config, describe_machine


def proportional_megabytes(pid: str) -> float:
    """Returns a process's PSS in MiB, in which each shared page is divided among the processes that map it."""
    try:
        found = re.search(r"^Pss:\s+(\d+)", Path(f"/proc/{pid}/smaps_rollup").read_text(), re.MULTILINE)
    except OSError:
        return 0
    return int(found[1]) / 1024 if found else 0


def peak_of(command: list[str]) -> float:
    peak = 0.0
    with subprocess.Popen(command, stderr=subprocess.DEVNULL) as launcher:
        while launcher.poll() is None:
            ranks = Path(f"/proc/{launcher.pid}/task/{launcher.pid}/children").read_text().split()
            peak = max([peak, *map(proportional_megabytes, ranks)])
            time.sleep(0.1)
    if launcher.returncode != 0:
        raise SystemExit(f"{' '.join(command)} failed")
    return peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="gpt2")
    parser.add_argument("--ranks", type=int, default=4)
    parser.add_argument("--precision", default="bf16")
    args = parser.parse_args()

    print(f"{describe_machine()}, {args.precision}\n")
    print("| Stage | Shared pages counted once, MiB | `peak_rss_mb` | Estimate, MiB |\n|---|---|---|---|")
    with tempfile.TemporaryDirectory() as folder:
        config, metrics = Path(folder, "config.json"), Path(folder, "metrics.jsonl")
        job = [str(config), f"--model={args.model}", f"--ranks={args.ranks}"]
        for stage in range(4):
            config.write_text(json.dumps(adamw_config(4, stage, precision=args.precision)))
            notes = subprocess.run([str(DRAWBAR), "check", *job], capture_output=True, text=True, check=True).stderr
            estimate = re.findall(r"about (\d+) MiB", notes)[stage]
            peak = peak_of([str(DRAWBAR), "train", *job, *PLAIN_RUN, "--steps=4", f"--metrics={metrics}"])
            resident = json.loads(metrics.read_text().splitlines()[-1])["peak_rss_mb"]
            print(f"| {stage} | {peak:.0f} | {resident:.0f} | {estimate} |", flush=True)


if __name__ == "__main__":
    main()
