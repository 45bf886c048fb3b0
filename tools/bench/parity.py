"""Checks 20 fp32 steps of Drawbar against the peers' GPT under torch's AdamW with clipping, from the same weights.

Run it with a Python that has the peers' packages (docs/performance.md).
"""

import argparse
import importlib
import itertools
import json
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import Any

import torch
from runs import DEMO_TEXT, PEERS, adamw_config, train
from safetensors.torch import save_file

STEPS = 20
BATCH = 12
LOSS_TOLERANCE = 1e-4
NORM_TOLERANCE = 1e-3
SIZE_KEYS = ("n_layer", "n_head", "n_embd", "n_positions", "vocab_size")
MODELS = {"small": (4, 4, 128, 64, 256), "odd": (3, 7, 77, 37, 257)}


def load_peer(folder: Path) -> ModuleType:
    sys.dont_write_bytecode = True
    sys.path.insert(0, str(folder))
    return importlib.import_module("gpt")


def reference_run(
    peer: ModuleType,
    sizes: dict[str, int],
    text: Path,
    folder: Path,
    make_optimizer: Callable[..., Any],
    **options: object,
) -> list[tuple[float, float]]:
    """Saves a fresh model into the folder, then returns the loss and gradient norm of each of its steps."""
    torch.manual_seed(0)
    model = peer.GPT(*sizes.values())
    (folder / "config.json").write_text(json.dumps(sizes))
    save_file(model.state_dict(), folder / "model.safetensors")

    matrices = [p for p in model.parameters() if p.dim() >= 2]
    vectors = [p for p in model.parameters() if p.dim() < 2]
    groups = [{"params": matrices, "weight_decay": 0.1}, {"params": vectors, "weight_decay": 0.0}]
    optimizer = make_optimizer(groups, **options)
    if hasattr(optimizer, "train"):
        optimizer.train()
    tokens = torch.frombuffer(bytearray(text.read_bytes()), dtype=torch.uint8)
    steps = []
    for step in range(STEPS):
        optimizer.zero_grad()
        loss = model(*peer.batch(tokens, step * BATCH, BATCH, sizes["n_positions"]))
        loss.backward()
        steps.append((loss.item(), torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0).item()))
        optimizer.step()
    return steps


def read_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peers", nargs="?", type=Path, help="a folder to use instead of tools/bench/peers")
    parser.add_argument("text", nargs="?", type=Path, help="text to train on; by default the trainer's demo text")
    args = parser.parse_args()
    if args.peers and not args.text and not args.peers.is_dir():
        args.peers, args.text = None, args.peers
    args.peers, args.text = args.peers or PEERS, args.text or DEMO_TEXT
    for file in args.peers / "gpt.py", args.text:
        if not file.is_file():
            parser.error(f"{file} is missing")
    return args


def main() -> None:
    args = read_arguments()
    peer = load_peer(args.peers)

    failures = 0
    for name, sizes in MODELS.items():
        with tempfile.TemporaryDirectory() as folder:
            shape = dict(zip(SIZE_KEYS, sizes, strict=True))
            expected = reference_run(peer, shape, args.text, Path(folder), torch.optim.AdamW, lr=1e-3)
            for stage, ranks, accumulation in itertools.product((0, 1, 2, 3), (1, 2, 3), (1, 2)):
                config = adamw_config(BATCH, stage, accumulation=accumulation)
                config["zero_optimization"]["stage3_param_persistence_threshold"] = 0
                metrics = train(config, model=folder, data=args.text, ranks=ranks, steps=STEPS)
                pairs = list(zip(metrics, expected, strict=True))
                loss_error = max(abs(line["loss"] - loss) for line, (loss, _) in pairs)
                norm_error = max(abs(line["grad_norm"] / norm - 1) for line, (_, norm) in pairs)
                passed = loss_error <= LOSS_TOLERANCE and norm_error <= NORM_TOLERANCE
                failures += not passed
                verdict = "ok  " if passed else "FAIL"
                print(
                    f"{verdict} {name}, stage {stage}, {ranks} ranks, {accumulation} micro-batches: "
                    f"loss off by {loss_error:.1e}, norm by {norm_error:.1e}"
                )
    sys.exit(1 if failures else 0)


if __name__ == "__main__":
    main()
