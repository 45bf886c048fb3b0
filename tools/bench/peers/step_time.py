"""Prints the median step time and the peak memory of PyTorch or DeepSpeed on one workload."""

import argparse
import json
import os
import resource
import statistics
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from gpt import GPT, WORKLOADS, batch
from launch import spawn

BUILD = Path(os.environ.get("DRAWBAR_BUILD", Path(__file__).resolve().parents[3] / "build"))
# What `drawbar train` reads by default.
TEXT = BUILD / "share/drawbar/demo.txt"
WARM_UP_STEPS = 3

# Takes inputs and targets, trains on them, and returns the loss.
TrainStep = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]


def deepspeed_step(model: GPT, stage: int, dtype: str, global_batch: int) -> TrainStep:
    import deepspeed  # Imported here, so that it does not add to the PyTorch peers' memory.

    config = {
        "train_batch_size": global_batch,
        "steps_per_print": 10**6,
        "gradient_clipping": 1.0,
        "optimizer": {"type": "AdamW", "params": {"lr": 1e-3, "weight_decay": 0.1}},
        "bf16": {"enabled": dtype == "bf16"},
        "zero_optimization": {"stage": stage},
    }
    engine, *_ = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)

    def step(tokens: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        loss = engine(tokens, targets)
        engine.backward(loss)
        engine.step()
        return loss

    return step


def torch_step(model: GPT, peer: str, dtype: str) -> TrainStep:
    autocast = dtype == "bf16" and peer != "fsdp2"
    if peer == "ddp":
        model = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    if peer == "fsdp2":
        from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

        policy = MixedPrecisionPolicy(param_dtype=torch.bfloat16 if dtype == "bf16" else None)
        for module in (*model.h, model):
            fully_shard(module, mp_policy=policy, reshard_after_forward=False)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, weight_decay=0.1, fused=True)
    forward = torch.compile(model) if peer == "compile" else model

    def step(tokens: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            loss = forward(tokens, targets)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss

    return step


def run(args: argparse.Namespace, rank: int) -> None:
    dist.init_process_group("gloo")
    layers, heads, width, context, vocabulary, global_batch = WORKLOADS[args.workload]
    torch.manual_seed(0)
    model = GPT(layers, heads, width, context, vocabulary)
    if args.peer.startswith("zero"):
        step = deepspeed_step(model, int(args.peer[-1]), args.dtype, global_batch)
    else:
        step = torch_step(model, args.peer, args.dtype)

    text = torch.frombuffer(bytearray(TEXT.read_bytes()), dtype=torch.uint8)
    micro_batch = global_batch // args.ranks
    times = []
    for number in range(WARM_UP_STEPS + args.steps):
        tokens, targets = batch(text, number * global_batch + rank * micro_batch, micro_batch, context)
        start = time.perf_counter()
        loss = step(tokens, targets)
        times.append(time.perf_counter() - start)
    if rank == 0:
        result = {
            "step_ms": round(1e3 * statistics.median(times[WARM_UP_STEPS:]), 1),
            "loss": round(loss.item(), 3),
            "peak_mb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024,
        }
        print("RESULT", json.dumps(vars(args) | result), flush=True)
    dist.destroy_process_group()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", choices=["torch", "compile", "ddp", "fsdp2", "zero0", "zero1", "zero2", "zero3"])
    parser.add_argument("workload", choices=WORKLOADS)
    parser.add_argument("dtype", choices=["fp32", "bf16"])
    parser.add_argument("ranks", type=int)
    parser.add_argument("steps", type=int, nargs="?", default=20, help="how many steps are timed")
    args = parser.parse_args()
    spawn(partial(run, args), args.ranks)


if __name__ == "__main__":
    main()
