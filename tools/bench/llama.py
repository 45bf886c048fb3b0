"""Whole steps of transformers' Llama: one DeepSpeed script, run as it is and under `drawbar as-deepspeed`."""

import json
from pathlib import Path
from typing import Any

from runs import PEERS, RANKS, median_and_range, print_progress, print_table, run_peer, step_figures
from steps import DEEPSPEED, DEEPSPEED_ZERO3, DRAWBAR_ZERO2, DRAWBAR_ZERO3, PYTORCH, StepResults

LLAMAS = json.loads((PEERS / "llamas.json").read_text())
LORA = "+lora"
MODELS = ("llama-20m", "llama-135m", f"llama-135m{LORA}")
TIMED_STEPS = 5
FUSED = {"fused_layers": True}
ENGINE_ALONE = "Drawbar, engine alone"
ALL_PYTORCH = PYTORCH | {"compiled DDP": ("ddp-compile", RANKS)}


def run(
    peers: Path, peer: str, result: StepResults, ranks: int, drawbar_keys: dict[str, Any] | None, steps: int
) -> dict[str, float]:
    arguments = [peer, result.model, result.precision, str(ranks), str(steps), json.dumps(drawbar_keys or {})]
    return step_figures(run_peer(peers / "llama_step.py", arguments, ranks, on_drawbar=drawbar_keys is not None))


def measure(model: str, precision: str, peers: Path, repeats: int, with_deepspeed_zero3: bool) -> StepResults:
    # label: (peer, ranks, the keys for Drawbar)
    engines: dict[str, tuple[str, int, dict[str, Any] | None]] = {
        DRAWBAR_ZERO2: ("zero2", RANKS, FUSED),
        DRAWBAR_ZERO3: ("zero3", RANKS, FUSED),
        ENGINE_ALONE: ("zero2", RANKS, {}),
        DEEPSPEED: ("zero2", RANKS, None),
    }
    if with_deepspeed_zero3:
        engines[DEEPSPEED_ZERO3] = ("zero3", RANKS, None)
    if not model.endswith(LORA):
        engines |= {name: (peer, ranks, None) for name, (peer, ranks) in ALL_PYTORCH.items()}
    result = StepResults(model, precision)
    for repeat in range(repeats):
        for name, (peer, ranks, keys) in engines.items():
            figures = run(peers, peer, result, ranks, keys, TIMED_STEPS)
            print_progress(f"{result.title()}, run {repeat + 1} of {repeats}, {name}: {figures}")
            result.milliseconds[name].append(figures["step_ms"])
            result.megabytes[name].append(figures["peak_mb"])
    return result


def matmul_gigaflops(model: str) -> float:
    """Of a step, with the causal half of attention. A frozen weight has no gradient, and adapters are not counted."""
    llama = LLAMAS[model.removesuffix(LORA)]
    sizes = llama["config"]
    layers, width = sizes["num_hidden_layers"], sizes["hidden_size"]
    key_width = width * sizes["num_key_value_heads"] // sizes["num_attention_heads"]
    weights = width * (layers * (2 * width + 2 * key_width + 3 * sizes["intermediate_size"]) + sizes["vocab_size"])
    products_a_token = (2 if model.endswith(LORA) else 3) * weights + 3 * layers * width * llama["context"]
    return float(2e-9 * llama["batch"] * llama["context"] * products_a_token)


def report(results: list[StepResults], limits: dict[str, float]) -> None:
    def times(name: str) -> list[str]:
        return [median_and_range(one.milliseconds[name]) if name in one.milliseconds else "" for one in results]

    def ratios(title: str, names: list[str], own: str) -> list[str]:
        best = [min((one.ratio(name, own) for name in names if name in one.milliseconds), default=0) for one in results]
        return [f"**{title}**", *(f"{ratio:.2f}" if ratio else "" for ratio in best)]

    precision = results[0].precision
    rate = limits[f"{precision} products, GFLOP/s"]
    rows = [[name, *times(name)] for name in (DRAWBAR_ZERO2, DRAWBAR_ZERO3, ENGINE_ALONE, DEEPSPEED, *ALL_PYTORCH)]
    rows += [
        ["matmul floor", *(f"{1e3 * matmul_gigaflops(one.model) / rate:.0f}" for one in results)],
        ratios("ZeRO-3 / ZeRO-2", [DRAWBAR_ZERO3], DRAWBAR_ZERO2),
        ratios("DeepSpeed / Drawbar", [DEEPSPEED], DRAWBAR_ZERO2),
        ratios("fastest PyTorch / Drawbar", list(ALL_PYTORCH), DRAWBAR_ZERO2),
        ratios("DeepSpeed / engine alone", [DEEPSPEED], ENGINE_ALONE),
        ratios("DDP / engine alone", ["DDP"], ENGINE_ALONE),
    ]
    print_table([f"A step in {precision}, ms", *(f"`{one.model}`" for one in results)], rows)


def scaling_row(model: str, precision: str) -> list[str]:
    """Drawbar's time and memory at the model's batch, and at ten times that."""
    batch = LLAMAS[model.removesuffix(LORA)]["batch"]
    result = StepResults(model, precision)
    runs = [
        run(PEERS, "zero2", result, RANKS, FUSED | {"train_batch_size": times * batch}, steps)
        for times, steps in ((1, TIMED_STEPS), (10, 1))
    ]
    return [f"`{model}`", *(f"{figures['step_ms']:.0f} ms, {figures['peak_mb']} MiB" for figures in runs)]
