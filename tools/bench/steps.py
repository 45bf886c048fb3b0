"""Whole training steps: Drawbar and each peer in turn, on the same model, data and optimizer."""

import json
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median

from runs import (
    RANKS,
    WORKLOADS,
    adamw_config,
    median_step_ms,
    print_table,
    run_peer,
    run_program,
    run_workload,
    spread,
)

OURS, OUR_ZERO3, STOCK = "Drawbar", "Drawbar, ZeRO-3", "Drawbar, stock layers"
DEEPSPEED, DEEPSPEED_ZERO3 = "DeepSpeed", "DeepSpeed, ZeRO-3"
# name: (the peer's own name, ranks)
PYTORCH = {"DDP": ("ddp", RANKS), "FSDP2": ("fsdp2", RANKS), "torch.compile": ("compile", 1)}


@dataclass
class Contest:
    """One value for each run, by contestant."""

    model: str
    precision: str
    milliseconds: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    megabytes: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))

    def title(self) -> str:
        return f"{self.model}, {self.precision}"

    def ratio(self, name: str, other: str = OURS) -> float:
        return median(self.milliseconds[name]) / median(self.milliseconds[other])


def run_round(contest: Contest, peers: Path | None, weighs_zero3: bool) -> Iterator[tuple[str, float, float]]:
    """Each contestant's name, step time and peak memory."""
    workload = WORKLOADS[contest.model]
    text = peers and peers.parent / "data/tinyshakespeare.txt"
    for name, stage in (OURS, 2), (OUR_ZERO3, 3):
        metrics = run_workload(contest.model, contest.precision, stage, **({"data": text} if text else {}))
        yield name, median_step_ms(metrics), metrics[-1]["peak_rss_mb"]
    config = json.dumps(adamw_config(workload.batch, stage=2, precision=contest.precision))
    yield STOCK, run_program("stock_gpt", config, *workload[:5], workload.timed_steps)["step, ms"], 0
    if not peers:
        return
    entrants = {DEEPSPEED: ("zero2", RANKS), **PYTORCH, **({DEEPSPEED_ZERO3: ("zero3", RANKS)} if weighs_zero3 else {})}
    for name, (peer, ranks) in entrants.items():
        arguments = [peer, contest.model, contest.precision, str(ranks), str(workload.timed_steps)]
        result = json.loads(run_peer(peers / "step_time.py", arguments, ranks).rpartition("RESULT ")[2].splitlines()[0])
        yield name, result["step_ms"], result["peak_mb"]


def hold(model: str, precision: str, peers: Path | None, repeats: int, weighs_zero3: bool) -> Contest:
    contest = Contest(model, precision)
    for _ in range(repeats):
        for name, milliseconds, megabytes in run_round(contest, peers, weighs_zero3):
            contest.milliseconds[name].append(milliseconds)
            contest.megabytes[name].append(megabytes)
    return contest


def floor_ms(contest: Contest, limits: dict[str, float]) -> float:
    """The products at the machine's best rate, and Adam's 30 bytes an element at its bandwidth."""
    workload = WORKLOADS[contest.model]
    products = workload.gigaflops() / limits[f"{contest.precision} products, GFLOP/s"]
    return 1e3 * (products + 30e-9 * workload.matrix_elements() / limits["bandwidth, GB/s"])


def report(contests: list[Contest], limits: dict[str, float]) -> None:
    names = [name for name in contests[0].milliseconds if name != DEEPSPEED_ZERO3]
    rows = [[name, *(spread(contest.milliseconds[name]) for contest in contests)] for name in names]
    rows.append(["the machine's floor", *(f"{floor_ms(contest, limits):.1f}" for contest in contests)])
    rows.append(["**ZeRO-3 / ZeRO-2**", *(f"{contest.ratio(OUR_ZERO3):.2f}" for contest in contests)])
    if DEEPSPEED in names:
        for own in OURS, STOCK:
            rows.append([f"**DeepSpeed / {own}**", *(f"{c.ratio(DEEPSPEED, own):.2f}" for c in contests)])
            best = (min(contest.ratio(name, own) for name in PYTORCH) for contest in contests)
            rows.append([f"**fastest PyTorch / {own}**", *(f"{ratio:.2f}" for ratio in best)])
    print_table([f"A step in {contests[0].precision}, ms", *(f"`{contest.model}`" for contest in contests)], rows)


def report_memory(contest: Contest) -> None:
    rows = []
    for stage, ours, theirs in ("ZeRO-2", OURS, DEEPSPEED), ("ZeRO-3", OUR_ZERO3, DEEPSPEED_ZERO3):
        own, peer = contest.megabytes[ours], contest.megabytes.get(theirs)
        rows.append([stage, spread(own), *([spread(peer), f"{median(own) / median(peer):.2f}"] if peer else ["", ""])])
    print_table([f"Peak MiB a rank: {contest.title()}", "Drawbar", "DeepSpeed", "Ratio"], rows)
