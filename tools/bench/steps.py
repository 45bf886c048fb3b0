"""Whole training steps: Drawbar and each peer in turn, on the same model, data and optimizer."""

import json
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from statistics import median

from allocators import GLIBC, Run, Trials
from runs import (
    RANKS,
    WORKLOADS,
    adamw_config,
    median_and_range,
    median_step_ms,
    print_progress,
    print_table,
    run_peer,
    run_program,
    run_workload,
    step_figures,
)

DRAWBAR_ZERO2, DRAWBAR_ZERO3, DRAWBAR_STOCK = "Drawbar", "Drawbar, ZeRO-3", "Drawbar, stock layers"
DEEPSPEED, DEEPSPEED_ZERO3, DEEPSPEED_GLIBC = "DeepSpeed", "DeepSpeed, ZeRO-3", "DeepSpeed, glibc's allocator"
# label: (the name that peers/step_time.py takes, ranks)
PYTORCH = {"DDP": ("ddp", RANKS), "FSDP2": ("fsdp2", RANKS), "torch.compile": ("compile", 1)}


@dataclass
class Plan:
    """What to run for one model."""

    model: str
    precision: str
    peers: Path | None
    repeats: int
    with_deepspeed_zero3: bool
    with_compile: bool
    emulates_bf16: bool

    def peer_engines(self, pytorch: dict[str, tuple[str, int]]) -> dict[str, tuple[str, int]]:
        engines = {DEEPSPEED: ("zero2", RANKS)}
        if self.with_deepspeed_zero3:
            engines[DEEPSPEED_ZERO3] = ("zero3", RANKS)
        return engines | {name: how for name, how in pytorch.items() if self.with_compile or "compile" not in how[0]}


@dataclass
class StepResults:
    """The step time and peak memory of each run of one model, by engine."""

    model: str
    precision: str
    milliseconds: dict[str, list[float]]
    megabytes: dict[str, list[float]]
    shares: dict[str, float]  # of the positions that are padding, and that have a label

    def title(self) -> str:
        return f"{self.model}, {self.precision}"

    def ratio(self, name: str, other: str = DRAWBAR_ZERO2) -> float:
        return median(self.milliseconds[name]) / median(self.milliseconds[other])


def run_in_turn(plan: Plan, own: dict[str, Run], peers: dict[str, Run]) -> StepResults:
    result = StepResults(plan.model, plan.precision, {}, {}, {})
    engines = {
        name: Trials(f"{result.title()}, {name}", run, is_peer=name in peers) for name, run in (own | peers).items()
    }
    for repeat in range(plan.repeats):
        print_progress(f"timing steps of {result.title()}: run {repeat + 1} of {plan.repeats}")
        for name, trials in engines.items():
            # DeepSpeed's ZeRO-3 appears only in the memory table, so memory decides its allocator.
            trials.repeat("peak_mb" if name == DEEPSPEED_ZERO3 else "step_ms")
    for name, trials in engines.items():
        result.milliseconds[name] = trials.values("step_ms")
        if name == DEEPSPEED:
            result.milliseconds[DEEPSPEED_GLIBC] = trials.values("step_ms", GLIBC)
        if "peak_mb" in trials.figures():
            result.megabytes[name] = trials.values("peak_mb")
    own_trials = engines[DRAWBAR_ZERO2]
    result.shares = {name: own_trials.values(name)[0] for name in {"padding", "labelled"} & {*own_trials.figures()}}
    return result


def measure(plan: Plan) -> StepResults:
    workload = WORKLOADS[plan.model]

    def drawbar(stage: int, _preload: str) -> dict[str, float]:
        metrics = run_workload(plan.model, plan.precision, stage)
        return {"step_ms": median_step_ms(metrics), "peak_mb": metrics[-1]["peak_rss_mb"]}

    def stock_layers(_preload: str) -> dict[str, float]:
        config = json.dumps(adamw_config(workload.batch, stage=2, precision=plan.precision))
        return {"step_ms": run_program("stock_gpt", config, *workload[:5], workload.timed_steps)["step, ms"]}

    def other(folder: Path, peer: str, ranks: int, preload: str) -> dict[str, float]:
        arguments = [peer, plan.model, plan.precision, str(ranks), str(workload.timed_steps)]
        return step_figures(run_peer(folder / "step_time.py", arguments, ranks, preload=preload))

    own: dict[str, Run] = {
        DRAWBAR_ZERO2: partial(drawbar, 2),
        DRAWBAR_ZERO3: partial(drawbar, 3),
        DRAWBAR_STOCK: stock_layers,
    }
    peers: dict[str, Run] = {}
    if plan.peers:
        peers = {name: partial(other, plan.peers, *how) for name, how in plan.peer_engines(PYTORCH).items()}
    return run_in_turn(plan, own, peers)


def lower_bound_ms(result: StepResults, limits: dict[str, float]) -> float:
    """Returns the time of the matmuls at the peak rate, plus Adam's 30 bytes an element at the memory bandwidth."""
    workload = WORKLOADS[result.model]
    matmuls = workload.gigaflops() / limits[f"{result.precision} products, GFLOP/s"]
    return 1e3 * (matmuls + 30e-9 * workload.matrix_elements() / limits["bandwidth, GB/s"])


def report(results: list[StepResults], limits: dict[str, float]) -> None:
    names = [name for name in results[0].milliseconds if name != DEEPSPEED_ZERO3]
    rows = [[name, *(median_and_range(result.milliseconds[name]) for result in results)] for name in names]
    rows.append(["lower bound", *(median_and_range([lower_bound_ms(result, limits)]) for result in results)])
    rows.append(["**ZeRO-3 / ZeRO-2**", *(f"{result.ratio(DRAWBAR_ZERO3):.2f}" for result in results)])
    if DEEPSPEED in names:
        for own in DRAWBAR_ZERO2, DRAWBAR_STOCK:
            rows.append([f"**DeepSpeed / {own}**", *(f"{result.ratio(DEEPSPEED, own):.2f}" for result in results)])
            best = (min(result.ratio(name, own) for name in PYTORCH if name in names) for result in results)
            rows.append([f"**fastest PyTorch / {own}**", *(f"{ratio:.2f}" for ratio in best)])
    print_table([f"A step in {results[0].precision}, ms", *(f"`{result.model}`" for result in results)], rows)


def report_memory(result: StepResults) -> None:
    with_peers = DEEPSPEED in result.megabytes
    rows = []
    for stage, ours, theirs in ("ZeRO-2", DRAWBAR_ZERO2, DEEPSPEED), ("ZeRO-3", DRAWBAR_ZERO3, DEEPSPEED_ZERO3):
        own = result.megabytes[ours]
        rows.append([stage, median_and_range(own)])
        if with_peers:
            peer = result.megabytes[theirs]
            rows[-1] += [median_and_range(peer), f"{median(own) / median(peer):.2f}"]
    title = f"Peak MiB a rank, `{result.model}` in {result.precision}"
    print_table([title, "Drawbar", *(["DeepSpeed", "Ratio"] if with_peers else [])], rows)


def scaling_row(model: str, precision: str) -> list[str]:
    """Returns a table row with Drawbar's time and memory at the model's batch, and at ten times that."""
    batches = [times * WORKLOADS[model].batch for times in (1, 10)]
    runs = [run_workload(model, precision, set=f"train_batch_size={batch}") for batch in batches]
    return [f"`{model}`", *(f"{median_step_ms(run):.0f} ms, {run[-1]['peak_rss_mb']:.0f} MiB" for run in runs)]


def report_growth(precision: str) -> None:
    """Prints the peak memory after 10, 100 and 1000 steps, which would show a leak."""
    peaks = {line["step"]: line["peak_rss_mb"] for line in run_workload("small", precision, steps=1000)}
    history = ", ".join(f"{peaks[step]:.1f} at step {step}" for step in (10, 100, 1000))
    print(f"Peak MiB of `small`: {history}.", flush=True)
