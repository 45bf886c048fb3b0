"""Measures each way of the mesh against Drawbar's own data parallelism. See docs/performance.md."""

import argparse
import json
import os
import statistics
import sys
from typing import Any

from runs import BUILD, DRAWBAR, PEERS, adamw_config, describe_machine, median_and_range, output_of, print_table

Figures = dict[str, float]
MODELS = {name: one["config"] for name, one in json.loads((PEERS / "llamas.json").read_text()).items()}
# Four ranks can share these heads.
LLAMA = MODELS["llama-20m"] | {"num_attention_heads": 8, "num_key_value_heads": 2}
# As in real models of the kind, the experts have nearly all of the weights.
MOE = MODELS["qwen3-moe-26m"] | {"num_experts": 32, "num_experts_per_tok": 4, "vocab_size": 8192}
LINK = "1gbit"


def on_one_host(ranks: int) -> list[object]:
    return [DRAWBAR, "launch", f"--ranks={ranks}", "--"]


def on_two_hosts(ranks_a_host: int) -> list[object]:
    return [PEERS.with_name("two_hosts"), LINK, f"--ranks-a-host={ranks_a_host}"]


def run(launcher: list[object], model: dict[str, Any], tokens: int, steps: int, configs: list[Any]) -> list[Figures]:
    command = [*launcher, sys.executable, PEERS / "on_mesh.py", *map(json.dumps, [model, tokens, steps, *configs])]
    environment = os.environ | {"PYTHONPATH": str(BUILD / "python"), "OMP_NUM_THREADS": "1"}
    results: list[Figures] = json.loads(output_of(list(map(str, command)), environment).rpartition("RESULT ")[2])
    return results


def compare(launcher: list[object], model: dict[str, Any], tokens: int, configs: dict[str, Any], repeats: int) -> None:
    """The configs take turns, and the first is the one to compare with."""
    results = run(launcher, model, tokens, 4, [*configs.values()] * repeats)
    times = [[one["step_ms"] for one in results[index :: len(configs)]] for index in range(len(configs))]
    ratios = [statistics.median(own) / statistics.median(times[0]) for own in times]
    rows = [
        [title, median_and_range(own), f"{ratio:.2f}", f"{one['sent_mb']:.1f}"]
        for title, own, ratio, one in zip(configs, times, ratios, results, strict=False)
    ]
    print_table([f"{results[0]['model_mb']:.0f} MB of weights", "A step, ms", "Ratio", "MB sent by a host"], rows)


def hybrid(_repeats: int) -> None:
    """A host must send half of the summed gradients and half of the new weights, which makes the model's size."""
    cases = [(stage, steps, size) for stage in range(4) for steps in (1, 4) for size in ((0, 2) if stage > 1 else (0,))]
    configs = [adamw_config(4 * steps, stage, accumulation=steps) for stage, steps, _ in cases]
    for config, (_, _, size) in zip(configs, cases, strict=True):
        config["zero_optimization"] |= {"zero_hpz_partition_size": size} if size else {}
    rows = [
        [*map(str, case), f"{one['sent_mb']:.1f}", f"{one['sent_mb'] / one['model_mb']:.2f}", f"{one['step_ms']:.0f}"]
        for case, one in zip(cases, run(on_two_hosts(2), LLAMA, 64, 3, configs), strict=True)
    ]
    print_table(["Stage", "Micro-batches", "Shard size", "MB sent by a host", "Of the minimum", "A step, ms"], rows)


def expert(repeats: int) -> None:
    spread = {"expert_parallel": {"enabled": True, "autoep_size": 2}}
    configs = {"ZeRO-3": adamw_config(4, 3), "ZeRO-2": adamw_config(4, 2)}
    configs |= {f"{title}, experts on 2 ranks": config | spread for title, config in configs.items()}
    compare(on_two_hosts(1), MOE, 256, configs, repeats)


def tensor(repeats: int) -> None:
    ways: dict[str, Any] = {
        "data": {},
        "tensor": {"tensor_parallel": {"autotp_size": 2}},
        "sequence": {"sequence_parallel_size": 2},
    }
    configs = {title: adamw_config(4, 2) | keys for title, keys in ways.items()}
    compare(on_one_host(2), MODELS["llama-20m"], 256, configs, repeats)


def sequence(_repeats: int) -> None:
    rows = []
    for ranks in 1, 2, 4:
        (one,) = run(on_one_host(ranks), LLAMA, 4096, 1, [adamw_config(1, 2) | {"sequence_parallel_size": ranks}])
        rows.append([str(ranks), f"{one['saved_mb']:.0f}", f"{one['peak_mb']:.0f}"])
    print_table(["Ranks", "MiB kept for backward", "Peak MiB of a rank"], rows)


def main() -> None:
    parts = {part.__name__: part for part in (hybrid, sequence, expert, tensor)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    print(f"On {describe_machine()}.\n")
    parts[args.part](args.repeats)


if __name__ == "__main__":
    main()
