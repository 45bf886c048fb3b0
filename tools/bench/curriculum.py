"""Prints validation loss against training time, with and without a curriculum of sequence lengths."""

import argparse
from itertools import accumulate
from pathlib import Path
from typing import Any

from runs import RANKS, adamw_config, describe_machine, fastest_type, train

CONTEXT = 256
STEPS = 800
CURRICULUM = {
    "enabled": True,
    "curriculum_type": "seqlen",
    "min_difficulty": 16,
    "max_difficulty": CONTEXT,
    "schedule_type": "fixed_linear",
    "schedule_config": {"total_curriculum_step": 600, "difficulty_step": 16},
}


def loss_curve(extra_config: dict[str, Any], text: Path) -> list[str]:
    """Trains, and returns a table cell "seconds | validation loss" for every 100 steps."""
    config = {**adamw_config(12, stage=2, precision=fastest_type()), **extra_config}
    metrics = train(config, ("--eval-every=100",), data=text, context=CONTEXT, ranks=RANKS, steps=STEPS)
    seconds = accumulate(line["step_ms"] / 1000 for line in metrics)
    return [
        f"{time:.1f} | {line['val_loss']:.3f}"
        for line, time in zip(metrics, seconds, strict=True)
        if "val_loss" in line
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    text = parser.parse_args().text
    rows = zip(loss_curve({}, text), loss_curve({"curriculum_learning": CURRICULUM}, text), strict=True)
    print(f"{describe_machine()}, {fastest_type()}\n")
    print("| Step | Without: seconds | Loss | With: seconds | Loss |\n|---|---|---|---|---|")
    for number, (without, with_curriculum) in enumerate(rows, 1):
        print(f"| {100 * number} | {without} | {with_curriculum} |")


if __name__ == "__main__":
    main()
