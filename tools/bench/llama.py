"""Whole steps of transformers' Llama: one DeepSpeed script, run as it is and under `drawbar as-deepspeed`."""

import json
from functools import partial
from pathlib import Path
from typing import Any

from allocators import Run
from runs import PEERS, RANKS, median_and_range, print_table, run_peer, step_figures
from steps import DEEPSPEED, DEEPSPEED_GLIBC, DRAWBAR_ZERO2, DRAWBAR_ZERO3, PYTORCH, Plan, StepResults, run_in_turn

LLAMAS = json.loads((PEERS / "llamas.json").read_text())
LORA, CHAT, PACKED = "+lora", "+chat", "+packed"
MODELS = ("llama-20m", "llama-135m", f"llama-135m{LORA}", f"llama-20m{CHAT}", f"llama-135m{CHAT}")
TIMED_STEPS = 5
ENGINE_ALONE, PACKED_DDP = "Drawbar, engine alone", "DDP, packed"
FULL_BATCH_PYTORCH = PYTORCH | {"compiled DDP": ("ddp-compile", RANKS)}
# torch.compile is left out, since it would compile again for a new length.
CHAT_PYTORCH = {"DDP": PYTORCH["DDP"], "FSDP2": PYTORCH["FSDP2"], PACKED_DDP: PYTORCH["DDP"]}
ALL_PYTORCH = FULL_BATCH_PYTORCH | CHAT_PYTORCH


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
    script = peers / "llama_step.py"
    return step_figures(run_peer(script, arguments, ranks, on_drawbar=drawbar_keys is not None, preload=preload))


def measure(plan: Plan) -> StepResults:
    def engine(name: str, peer: str, ranks: int, drawbar_keys: dict[str, Any] | None = None) -> Run:
        workload = plan.model.replace(CHAT, PACKED) if name == PACKED_DDP else plan.model
        return partial(run, plan.peers or PEERS, workload, plan.precision, peer, ranks, drawbar_keys)

    own: dict[str, tuple[str, int, dict[str, Any]]] = {
        DRAWBAR_ZERO2: ("zero2", RANKS, {}),
        DRAWBAR_ZERO3: ("zero3", RANKS, {}),
        ENGINE_ALONE: ("zero2", RANKS, {"fused_layers": False}),
    }
    peers = plan.peer_engines({} if LORA in plan.model else CHAT_PYTORCH if CHAT in plan.model else FULL_BATCH_PYTORCH)
    return run_in_turn(
        plan,
        {name: engine(name, *how) for name, how in own.items()},
        {name: engine(name, *how) for name, how in peers.items()},
    )


def matmul_gigaflops(model: str) -> float:
    """Returns a step's matmul GFLOP, with half of attention as it is causal. Adapters are not counted."""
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
    names = DRAWBAR_ZERO2, DRAWBAR_ZERO3, ENGINE_ALONE, DEEPSPEED, DEEPSPEED_GLIBC, *ALL_PYTORCH
    floors = ("" if CHAT in one.model else f"{1e3 * matmul_gigaflops(one.model) / rate:.0f}" for one in results)
    rows = [
        *([name, *times(name)] for name in names),
        ["matmul floor", *floors],
        ratios("ZeRO-3 / ZeRO-2", [DRAWBAR_ZERO3], DRAWBAR_ZERO2),
        ratios("DeepSpeed / Drawbar", [DEEPSPEED], DRAWBAR_ZERO2),
        ratios("fastest PyTorch / Drawbar", list(ALL_PYTORCH), DRAWBAR_ZERO2),
        ratios("DeepSpeed / engine alone", [DEEPSPEED], ENGINE_ALONE),
        ratios("DDP / engine alone", ["DDP"], ENGINE_ALONE),
    ]
    rows = [row for row in rows if any(row[1:])]
    print_table([f"A step in {precision}, ms", *(f"`{one.model}`" for one in results)], rows)


def scaling_row(model: str, precision: str) -> list[str]:
    """Returns a table row with Drawbar's time and memory at the model's batch, and at ten times that."""
    batch = LLAMAS[model.removesuffix(LORA)]["batch"]
    runs = [
        run(PEERS, model, precision, "zero2", RANKS, {"train_batch_size": times * batch}, steps=steps)
        for times, steps in ((1, TIMED_STEPS), (10, 1))
    ]
    return [f"`{model}`", *(f"{figures['step_ms']:.0f} ms, {figures['peak_mb']} MiB" for figures in runs)]
