"""Times training steps under PyTorch or DeepSpeed, and prints the typical time and the peak memory."""

import argparse
import json
import os
import re
import statistics
import time
from collections.abc import Callable
from functools import cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from launch import spawn

BUILD = Path(os.environ.get("DRAWBAR_BUILD", Path(__file__).resolve().parents[3] / "build"))
# The text that `drawbar train` reads by default.
TEXT = BUILD / "share/drawbar/demo.txt"
PEERS = ("torch", "compile", "ddp", "ddp-compile", "fsdp2", "zero0", "zero1", "zero2", "zero3")

# The keyword arguments of a model's forward.
Batch = dict[str, torch.Tensor]
# Trains on a batch, and returns the loss.
TrainStep = Callable[[Batch], torch.Tensor]


class Workload(NamedTuple):
    make_model: Callable[[dict[str, Any] | None], Any]  # takes DeepSpeed's config, if there is one
    make_batch: Callable[[int, int], Batch]  # takes the first sample's index and the batch size
    loss: Callable[[Any, Batch], torch.Tensor]  # takes the model and a batch
    batch: int
    rate: float
    warm_up_steps: int
    typical: Callable[[list[float]], float] = statistics.median  # reduces the steps' times to one figure
    describe: Callable[[list[Batch]], dict[str, float]] | None = None  # figures about the timed batches


@cache
def text() -> torch.Tensor:
    return torch.frombuffer(bytearray(TEXT.read_bytes()), dtype=torch.uint8)


def deepspeed_step(workload: Workload, args: argparse.Namespace) -> TrainStep:
    import deepspeed  # Imported here, so that it does not add to the PyTorch peers' memory.

    config = {
        "train_batch_size": workload.batch,
        "steps_per_print": 10**6,
        "gradient_clipping": 1.0,
        "optimizer": {"type": "AdamW", "params": {"lr": workload.rate, "weight_decay": 0.1}},
        "bf16": {"enabled": args.dtype == "bf16"},
        "zero_optimization": {"stage": int(args.peer[-1])},
    } | args.keys
    deepspeed.init_distributed()
    model = workload.make_model(config)
    engine, *_ = deepspeed.initialize(model=model, model_parameters=trainable(model), config=config)

    def step(batch: Batch) -> torch.Tensor:
        loss = workload.loss(engine, batch)
        engine.backward(loss)
        engine.step()
        if args.save:
            engine.save_checkpoint(args.save)
        return loss

    return step


def torch_step(workload: Workload, args: argparse.Namespace) -> TrainStep:
    model = workload.make_model(None)
    autocast = args.dtype == "bf16" and args.peer != "fsdp2"
    if args.peer.startswith("ddp"):
        model = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    if args.peer == "fsdp2":
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

        policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16 if args.dtype == "bf16" else None)
        blocks = next(module for module in model.modules() if isinstance(module, torch.nn.ModuleList))
        for module in (*blocks, model):
            fully_shard(module, mp_policy=policy, reshard_after_forward=False)
    optimizer = torch.optim.AdamW(trainable(model), lr=workload.rate, weight_decay=0.1, fused=True)
    forward = torch.compile(model) if args.peer.endswith("compile") else model

    def step(batch: Batch) -> torch.Tensor:
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            loss = workload.loss(forward, batch)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return step


def trainable(model: torch.nn.Module) -> list[torch.nn.Parameter]:
    return [parameter for parameter in model.parameters() if parameter.requires_grad]


def take_peak_mb() -> int:
    """Returns the most resident memory that any rank has had since the last call. All ranks call."""
    peak = torch.tensor(int(re.findall(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[0]) // 1024)
    Path("/proc/self/clear_refs").write_text("5")
    dist.all_reduce(peak, dist.ReduceOp.MAX)
    return int(peak)


def run(workload: Workload, args: argparse.Namespace, rank: int) -> None:
    dist.init_process_group("gloo")
    torch.manual_seed(0)
    step = (deepspeed_step if args.peer.startswith("zero") else torch_step)(workload, args)
    global_batch = args.keys.get("train_batch_size", workload.batch)
    micro_batch = global_batch // args.ranks
    firsts = range(0, (workload.warm_up_steps + args.steps) * global_batch, micro_batch)
    times, start_peak_mb = [], take_peak_mb()
    for first in firsts[rank :: args.ranks]:
        batch = workload.make_batch(first, micro_batch)
        start = time.perf_counter()
        loss = step(batch)
        times.append(time.perf_counter() - start)
    training_peak_mb = take_peak_mb()
    if rank == 0:
        result = {
            "step_ms": round(1e3 * workload.typical(times[workload.warm_up_steps :]), 1),
            "loss": round(loss.item(), 3),
            "peak_mb": max(start_peak_mb, training_peak_mb),
            "training_peak_mb": training_peak_mb,
        }
        if workload.describe:
            timed = firsts[workload.warm_up_steps * args.ranks :]
            result |= workload.describe([workload.make_batch(first, micro_batch) for first in timed])
        print("RESULT", json.dumps(vars(args) | result), flush=True)
    dist.destroy_process_group()


def main(workloads: dict[str, Workload]) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", choices=PEERS)
    parser.add_argument("workload", choices=workloads)
    parser.add_argument("dtype", choices=["fp32", "bf16"])
    parser.add_argument("ranks", type=int)
    parser.add_argument("steps", type=int, nargs="?", default=20, help="how many steps are timed")
    parser.add_argument("keys", type=json.loads, nargs="?", default={}, help="JSON to put into DeepSpeed's config")
    parser.add_argument("--save", help="a folder for a checkpoint after each step of a zero peer")
    args = parser.parse_args()
    spawn(partial(run, workloads[args.workload], args), args.ranks)
