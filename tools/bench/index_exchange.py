"""Checks that DeepSpeed reads the index files of `drawbar analyze`, and that Drawbar trains from DeepSpeed's.

Run it with a Python that has the peers' packages (docs/performance.md), and with DS_ACCELERATOR=cpu.
"""

import argparse
import json
import tempfile
from pathlib import Path

import numpy as np
import torch
from deepspeed.runtime.data_pipeline.data_sampling.data_analyzer import DataAnalyzer
from deepspeed.runtime.data_pipeline.data_sampling.indexed_dataset import MMapIndexedDataset
from runs import DRAWBAR, adamw_config, output_of, train

CONTEXT = 64
FILES = ("index_to_sample", "index_to_metric", "sample_to_metric", "index_to_sample_percentile_merged")


def longest_lines(samples: torch.Tensor) -> np.ndarray:
    return np.array([max(map(len, bytes(sample.tolist()).split(b"\n"))) for sample in samples], np.int64)


def rows_of(folder: Path, name: str) -> list[list[int]]:
    index = MMapIndexedDataset(str(folder / "length" / f"length_{name}"), skip_warmup=True)
    return [sorted(index[row].tolist()) for row in range(len(index))]


def losses_with(folder: Path, text: Path) -> list[float]:
    metric = {f"{name}_path": str(folder / "length" / f"length_{name}") for name in FILES[:2]} | {
        "difficulty_type": "value",
        "clustering_type": "schedule_based",
        "min_difficulty": 30,
        "max_difficulty": 64,
        "schedule_type": "fixed_linear",
        "schedule_config": {"total_curriculum_step": 10, "difficulty_step": 2},
    }
    sampling = {"curriculum_learning": {"enabled": True, "curriculum_metrics": {"length": metric}}}
    config = {**adamw_config(4, stage=0), "data_efficiency": {"data_sampling": sampling}}
    return [line["loss"] for line in train(config, ("--no-eval", f"--val-data={text}"), data=text, steps=12)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    text = parser.parse_args().text
    samples = torch.from_numpy(np.fromfile(text, np.uint8)).unfold(0, CONTEXT + 1, CONTEXT)
    with tempfile.TemporaryDirectory() as folder:
        ours, theirs = Path(folder, "drawbar"), Path(folder, "deepspeed")
        output_of([str(DRAWBAR), "analyze", f"--data={text}", f"--val-data={text}", f"--out={ours}"])
        analyzer = DataAnalyzer(
            samples,
            batch_size=500,
            metric_names=["length"],
            metric_functions=[longest_lines],
            metric_types=["single_value_per_sample"],
            metric_dtypes=[np.int64],
            save_path=str(theirs),
        )
        analyzer.run_map()
        analyzer.run_reduce()
        results = {name: rows_of(ours, name) == rows_of(theirs, name) for name in FILES}
        results["training"] = losses_with(ours, text) == losses_with(theirs, text)
    print(f"{len(samples)} samples; the same from both analyzers: {json.dumps(results)}")
    raise SystemExit(0 if all(results.values()) else 1)


if __name__ == "__main__":
    main()
