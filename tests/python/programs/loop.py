"""usage: loop.py MODE FOLDER. Trains, prints "running" and at last the losses, and has the mishap that MODE names."""

import itertools
import os
import sys

import torch.distributed as dist
from support import Regression, regression_batches, seeded, start, train

import drawbar

mode, folder = sys.argv[1:]
if mode == "own_group":
    # The engine must follow the group, not the variables.
    place = {"rank": int(os.environ.pop("RANK")), "world_size": int(os.environ.pop("WORLD_SIZE"))}
    dist.init_process_group("gloo", f"file://{folder}/store", **place)
if mode == "no_interface":
    # On GPUs the default group is NCCL's, and needs no such variable.
    dist.init_process_group("gloo")
    del os.environ["GLOO_SOCKET_IFNAME"]
if mode == "stop":
    drawbar.catch_stop_signals()
engine = start(seeded(Regression), 3, **{"communication": {"type": "c10d"}} if mode == "fail_c10d" else {})
losses = train(engine, regression_batches())
if engine.global_rank == 0:
    print("running", flush=True)
for _ in itertools.count() if mode in ("endless", "stop", "fail", "fail_c10d") else ():
    if mode.startswith("fail") and engine.global_rank == 1:
        raise ZeroDivisionError("the cause")
    engine.backward(engine(**regression_batches(1)[0]) * 0)
    engine.step()
    if engine.stop_signal():
        engine.save_checkpoint(folder)
        break
if engine.global_rank == 0:
    print(losses)
