"""Whole steps of transformers' models: one DeepSpeed script, run as it is and under `drawbar as-deepspeed`."""

import json
from collections.abc import Callable
from functools import partial
from pathlib import Path
from statistics import median
from typing import Any

from allocators import Run
from runs import PEERS, RANKS, median_and_range, print_table, run_peer, step_figures
from steps import DEEPSPEED, DEEPSPEED_GLIBC, DRAWBAR_ZERO2, DRAWBAR_ZERO3, PYTORCH, Plan, StepResults, run_in_turn

LLAMAS = json.loads((PEERS / "llamas.json").read_text())
LORA, CHAT, PACKED, TRL = "+lora", "+chat", "+packed", "trl-example"
SMALL_CHAT = f"llama-20m{CHAT}"
MODELS = (
    *(SMALL_CHAT, f"{SMALL_CHAT}{LORA}", f"{SMALL_CHAT}{LORA}+recompute", "llama-135m", f"llama-135m{CHAT}"),
    *(TRL, "bert-base+pairs", f"gemma3-20m{CHAT}", f"qwen3-moe-26m{CHAT}"),
)
WITH_MEMORY, WITH_TEN_BATCHES = f"llama-135m{CHAT}", (SMALL_CHAT, "llama-135m")
TIMED_STEPS, CHAT_BATCH = 5, 8
ENGINE_ALONE, EMULATED_BF16 = "Drawbar, engine alone", "Drawbar, bf16"
ALL_PYTORCH = PYTORCH | {"compiled DDP": ("ddp-compile", RANKS)}


def run(
    peers: Path,
    workload: str,
    precision: str,
    peer: str,
    ranks: int,
    drawbar_keys: dict[str, Any] | None,
    preload: str = "",
    *,
    steps: int = TIMED_STEPS,
    more: tuple[str, ...] = (),
) -> dict[str, float]:
    """Times one run: on Drawbar, with `drawbar_keys` added to the config, or on the peer itself if that is None."""
    arguments = [peer, workload, precision, str(ranks), str(steps), json.dumps(drawbar_keys or {}), *more]
    script = PEERS / "trl_example.py" if workload == TRL else peers / "llama_step.py"
    return step_figures(run_peer(script, arguments, ranks, on_drawbar=drawbar_keys is not None, preload=preload))


def measure(plan: Plan) -> StepResults:
    def engine(peer: str, ranks: int, keys: dict[str, Any] | None = None, precision: str = plan.precision) -> Run:
        # PyTorch gets its dialogues packed, as a tuned job has them.
        workload = plan.model if peer.startswith("zero") else plan.model.replace(CHAT, PACKED)
        return partial(run, plan.peers or PEERS, workload, precision, peer, ranks, keys)

    own = {DRAWBAR_ZERO2: engine("zero2", RANKS, {})}
    if plan.model.startswith("llama") or plan.model == TRL:
        own[DRAWBAR_ZERO3] = engine("zero3", RANKS, {})
    if plan.model == SMALL_CHAT:
        own[ENGINE_ALONE] = engine("zero2", RANKS, {"fused_layers": False})
    if plan.model in (SMALL_CHAT, TRL) and plan.emulates_bf16:
        own[EMULATED_BF16] = engine("zero2", RANKS, {}, "bf16")
    has_pytorch = plan.model.startswith("llama") and "+recompute" not in plan.model
    peers = plan.peer_engines(ALL_PYTORCH if has_pytorch else {})
    return run_in_turn(plan, own, {name: engine(*how) for name, how in peers.items()})


def matmul_gigaflops(model: str) -> float:
    """Returns a step's matmul GFLOP on full rows, with half of attention as it is causal."""
    llama = LLAMAS[model]
    sizes = llama["config"]
    layers, width = sizes["num_hidden_layers"], sizes["hidden_size"]
    key_width = width * sizes["num_key_value_heads"] // sizes["num_attention_heads"]
    weights = width * (layers * (2 * width + 2 * key_width + 3 * sizes["intermediate_size"]) + sizes["vocab_size"])
    products_a_token = 3 * weights + 3 * layers * width * llama["context"]
    return float(2e-9 * llama["batch"] * llama["context"] * products_a_token)


def report(results: list[StepResults], limits: dict[str, float]) -> None:
    def time(one: StepResults, *names: str) -> str:
        found = [one.milliseconds[name] for name in names if name in one.milliseconds]
        return median_and_range(min(found, key=median)) if found else ""

    def ratio(one: StepResults, *names: str) -> str:
        found = [one.ratio(name) for name in names if name in one.milliseconds]
        return f"{min(found):.2f}" if found else ""

    def share(one: StepResults, name: str) -> str:
        return f"{one.shares[name]:.0%}" if name in one.shares else ""

    precision = results[0].precision
    columns: dict[str, Callable[[StepResults], str]] = {
        "Padding": lambda one: share(one, "padding"),
        "Labelled": lambda one: share(one, "labelled"),
        "Drawbar": lambda one: time(one, DRAWBAR_ZERO2),
        "DeepSpeed": lambda one: time(one, DEEPSPEED),
        "without tcmalloc": lambda one: time(one, DEEPSPEED_GLIBC),
        "Best PyTorch": lambda one: time(one, *ALL_PYTORCH),
        "**DeepSpeed / Drawbar**": lambda one: ratio(one, DEEPSPEED),
        "**PyTorch / Drawbar**": lambda one: ratio(one, *ALL_PYTORCH),
        "ZeRO-3 / ZeRO-2": lambda one: ratio(one, DRAWBAR_ZERO3),
        "bf16 / fp32": lambda one: ratio(one, EMULATED_BF16),
        "Unfused / fused": lambda one: ratio(one, ENGINE_ALONE),
    }
    columns = {title: cell for title, cell in columns.items() if any(map(cell, results))}
    rows = [[f"`{one.model}`", *(cell(one) for cell in columns.values())] for one in results]
    print_table([f"A step in {precision}, ms", *columns], rows)
    for one in (one for one in results if one.model in LLAMAS):
        floor = 1e3 * matmul_gigaflops(one.model) / limits[f"{precision} products, GFLOP/s"]
        print(f"The matmuls of `{one.model}` take {floor:.0f} ms at the machine's best rate.\n", flush=True)


def scaling_row(model: str, precision: str) -> list[str]:
    """Returns a table row with Drawbar's time and memory at the model's batch, and at ten times that."""
    batch = CHAT_BATCH if CHAT in model else LLAMAS[model]["batch"]
    runs = [
        run(PEERS, model, precision, "zero2", RANKS, {"train_batch_size": times * batch}, steps=steps)
        for times, steps in ((1, TIMED_STEPS), (10, 1))
    ]
    return [f"`{model}`", *(f"{figures['step_ms']:.0f} ms, {figures['peak_mb']} MiB" for figures in runs)]
