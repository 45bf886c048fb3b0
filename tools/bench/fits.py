"""Measures what makes a job fit: a 4-bit base, a long context, and `drawbar plan`. See docs/performance.md."""

import argparse
import re
import subprocess
import tempfile
from functools import partial
from pathlib import Path
from typing import Any

from allocators import Trials
from llama import run as run_llama
from runs import (
    DRAWBAR,
    PEERS,
    RANKS,
    describe_machine,
    median_and_range,
    print_progress,
    print_table,
    run_peer,
    step_figures,
)

SIZES = {"num_hidden_layers": 8, "hidden_size": 768, "num_attention_heads": 12, "vocab_size": 32000}
GROUPED = SIZES | {"num_key_value_heads": 4, "head_dim": 64, "intermediate_size": 2048, "tie_word_embeddings": True}
ARCHITECTURES: dict[str, Any] = {
    "llama": GROUPED | {"dtype": "bfloat16"},
    "gpt2": SIZES,
    "gemma3_text": GROUPED | {"sliding_window": 128},
    "qwen3_moe": GROUPED | {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 256},
    "gpt_neox": SIZES | {"intermediate_size": 3072},
}
TOKENS, BATCH = 256, 4
# A budget lies this far on the way from the least that any plan takes to what the fastest takes.
BUDGETS = 0.05, 0.5, 1.0


def compare(runs: dict[str, tuple[str, str, bool]], peer: str, steps: int, repeats: int) -> None:
    """`runs` maps a title to a workload, its precision, and whether that runs on DeepSpeed."""
    trials = []
    for title, (workload, precision, is_peer) in runs.items():
        run = partial(run_llama, PEERS, workload, precision, peer, RANKS, None if is_peer else {}, steps=steps)
        trials.append(Trials(title, run, is_peer=is_peer))
    for one in trials * repeats:
        one.repeat("step_ms", "training_peak_mb")
    figures = {"step_ms": "A step, ms", "training_peak_mb": "Peak MiB while training", "peak_mb": "With loading"}
    rows = [[one.title, *(median_and_range(one.values(name)) for name in figures)] for one in trials]
    print_table([f"At ZeRO-{peer[-1]}", *figures.values()], rows)


def plan(folder: Path, gigabytes: float) -> tuple[str, str]:
    options = f"--ranks={RANKS}", f"--tokens={TOKENS}", f"--batch={BATCH}", f"--nvme-path={folder}/swap"
    command = [str(DRAWBAR), "plan", str(folder), *options, f"--memory={gigabytes}GB"]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    return result.stdout, result.stderr


def gigabytes_after(words: str, text: str) -> float:
    return float(re.findall(rf"{words}\s+([\d.]+) GB", text)[0])


def plan_rows(kind: str) -> list[list[str]]:
    from transformers import AutoConfig, AutoModelForCausalLM

    rows = []
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **ARCHITECTURES[kind])).save_pretrained(folder)
        least = gigabytes_after("The least that would is", plan(folder, 0.1)[1])
        most = 1.07 * gigabytes_after("total", plan(folder, 100)[1])
        for budget in (round(least + share * (most - least), 2) for share in BUDGETS):
            config, table = plan(folder, budget)
            output = run_peer(PEERS / "planned.py", [name, config, str(TOKENS), str(RANKS)], on_drawbar=True)
            estimate, peak = gigabytes_after("total", table), step_figures(output)["peak_mb"] * 2**20 / 1e9
            sizes = (f"{size:.2f}" for size in (budget, estimate, peak))
            rows.append([f"`{kind}`", re.findall(r"a rank is (.*):", table)[0], *sizes, f"{estimate / peak - 1:+.0%}"])
            print_progress(f"{rows[-1]}\n{table}")
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["4bit", "long", "plans"])
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--models", nargs="+", choices=ARCHITECTURES, default=list(ARCHITECTURES))
    args = parser.parse_args()
    print(f"On {describe_machine()}.\n")
    if args.part == "4bit":
        quantized = "llama-1b+4bit+lora"
        runs = {
            "4-bit base": (quantized, "fp32", False),
            "plain base": ("llama-1b+lora", "fp32", False),
            "4-bit base on DeepSpeed": (quantized, "fp32", True),
            "4-bit base, the rest in bf16": (quantized, "bf16", False),
        }
        compare(runs, "zero3", 3, args.repeats)
    elif args.part == "long":
        workload = "llama-20m+long+recompute"
        compare({"Drawbar": (workload, "fp32", False), "DeepSpeed": (workload, "fp32", True)}, "zero2", 1, args.repeats)
    else:
        rows = [row for kind in args.models for row in plan_rows(kind)]
        print_table(["Model", "Plan", "Budget, GB", "Estimate", "Peak", "Error"], rows)


if __name__ == "__main__":
    main()
