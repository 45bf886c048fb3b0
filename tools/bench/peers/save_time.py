"""Times how long `save_checkpoint` holds up the training, under DeepSpeed or Drawbar's stand-in."""

import argparse
import json
import resource
import shutil
import statistics
import time
from functools import partial
from pathlib import Path

import torch
import torch.distributed as dist
from launch import spawn
from llama_step import full_batch, make_model

LLAMA = json.loads(Path(__file__).with_name("llamas.json").read_text())["llama-135m"]
SAVES = 5
STEPS_BETWEEN = 2


def run(args: argparse.Namespace, rank: int) -> None:
    import deepspeed

    deepspeed.init_distributed("gloo")
    config = {"train_batch_size": LLAMA["batch"], "optimizer": {"type": "AdamW", "params": {"lr": 1e-4}}} | args.keys
    model = make_model(LLAMA["config"], "", config)
    engine, *_ = deepspeed.initialize(model=model, model_parameters=model.parameters(), config=config)
    own = LLAMA["batch"] // dist.get_world_size()
    pauses, steps = [], []
    for _ in range(SAVES):
        start = time.perf_counter()
        for _ in range(STEPS_BETWEEN):
            engine.backward(engine(**full_batch(LLAMA["context"], rank * own, own)).loss)
            engine.step()
        dist.barrier()
        steps.append((time.perf_counter() - start) / STEPS_BETWEEN)
        # Older checkpoints go outside the timed part, all but the one that may still be on its way.
        for older in sorted(args.folder.glob("global_step*"), key=lambda one: one.stat().st_mtime)[:-1]:
            shutil.rmtree(older, ignore_errors=True)
        dist.barrier()
        start = time.perf_counter()
        engine.save_checkpoint(args.folder)
        dist.barrier()
        pauses.append(time.perf_counter() - start)
    peak_mb = torch.tensor(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024)
    dist.all_reduce(peak_mb, dist.ReduceOp.MAX)
    figures = {"first": pauses[0], "pause": statistics.median(pauses), "step": statistics.median(steps[1:])}
    for name, value in (figures | {"peak": peak_mb.item()}).items() if rank == 0 else ():
        print(f"RESULT {name}: {value}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("ranks", type=int)
    parser.add_argument("keys", type=json.loads, help="JSON to put into DeepSpeed's config")
    arguments = parser.parse_args()
    spawn(partial(run, arguments), arguments.ranks)
