"""Runs `drawbar train` for the benchmarks and cross-checks."""

import json
import subprocess
import tempfile
from pathlib import Path
from typing import Any

DRAWBAR = Path(__file__).resolve().parents[2] / "build/bin/drawbar"


def output_of(command: list[str], environment: dict[str, str] | None = None) -> str:
    """The command's standard output. If it fails, exits with its messages."""
    result = subprocess.run(command, capture_output=True, text=True, env=environment, check=False)
    if result.returncode != 0:
        raise SystemExit(f"{' '.join(command)} failed:\n{result.stderr}")
    return result.stdout


def train(config: dict[str, Any], **flags: object) -> list[dict[str, Any]]:
    """The metrics of each step of an unshuffled run without evaluation."""
    with tempfile.TemporaryDirectory() as folder:
        config_file, metrics = Path(folder, "config.json"), Path(folder, "metrics.jsonl")
        config_file.write_text(json.dumps(config))
        options = [f"--{name}={value}" for name, value in {**flags, "metrics": metrics}.items()]
        output_of([str(DRAWBAR), "train", str(config_file), "--no-shuffle", "--no-eval", *options])
        return [json.loads(line) for line in metrics.read_text().splitlines()]


def adamw_config(batch: int, stage: int, *, bf16: bool = False, accumulation: int = 1) -> dict[str, Any]:
    """The settings that the peers train with."""
    return {
        "train_batch_size": batch,
        "gradient_accumulation_steps": accumulation,
        "gradient_clipping": 1.0,
        "optimizer": {"type": "AdamW", "params": {"lr": 1e-3, "weight_decay": 0.1}},
        "bf16": {"enabled": bf16},
        "zero_optimization": {"stage": stage},
    }
