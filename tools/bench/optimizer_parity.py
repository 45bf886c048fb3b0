"""Checks 20 fp32 steps of each published optimizer against its reference, also across a resume on other ranks.

Run it with a Python that has the peers' packages (docs/performance.md).
"""

import argparse
import itertools
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch
from parity import BATCH, LOSS_TOLERANCE, MODELS, SIZE_KEYS, STEPS, load_peer, reference_run
from prodigyopt import Prodigy
from runs import DEMO_TEXT, PEERS, PLAIN_RUN, adamw_config, train
from schedulefree import AdamWScheduleFree

OPTIMIZERS: dict[str, tuple[Any, dict[str, Any]]] = {
    "Adafactor": (torch.optim.Adafactor, {"lr": 0.01}),
    "ScheduleFreeAdamW": (AdamWScheduleFree, {"lr": 0.0025, "warmup_steps": 4}),
    # Without bias correction the loss spikes, and the reference then differs from itself by more than the tolerance.
    "Prodigy": (Prodigy, {"lr": 1.0, "d0": 1e-4, "use_bias_correction": True}),
}


def losses_of(config: dict[str, Any], rank_counts: tuple[int, ...], **flags: object) -> list[float]:
    """Returns the losses of a run that stops and resumes, with one leg for each entry of `rank_counts`."""
    losses = []
    with tempfile.TemporaryDirectory() as out:
        for part, ranks in enumerate(rank_counts, 1):
            steps = STEPS * part // len(rank_counts)
            metrics = train(config, (*PLAIN_RUN, "--resume"), ranks=ranks, steps=steps, out=out, **flags)
            losses += [line["loss"] for line in metrics]
    return losses


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", nargs="?", type=Path, default=DEMO_TEXT, help="text to train on")
    text = parser.parse_args().text
    sizes = dict(zip(SIZE_KEYS, MODELS["odd"], strict=True))

    failures = 0
    for name, (reference, params) in OPTIMIZERS.items():
        with tempfile.TemporaryDirectory() as folder:
            expected = reference_run(load_peer(PEERS), sizes, text, Path(folder), reference, **params)
            for stage, rank_counts in itertools.product((0, 1, 2, 3), ((1,), (2,), (3,), (3, 2))):
                config = adamw_config(BATCH, stage)
                config["optimizer"] = {"type": name, "params": {**params, "weight_decay": 0.1}}
                config["zero_optimization"]["stage3_param_persistence_threshold"] = 0
                losses = losses_of(config, rank_counts, model=folder, data=text)
                error = max(abs(loss - wanted) for loss, (wanted, _) in zip(losses, expected, strict=True))
                failures += error > LOSS_TOLERANCE
                verdict = "FAIL" if error > LOSS_TOLERANCE else "ok  "
                ranks = " then ".join(map(str, rank_counts))
                print(f"{verdict} {name}, stage {stage}, {ranks} ranks: loss off by {error:.1e}")
    sys.exit(1 if failures else 0)


if __name__ == "__main__":
    main()
