"""usage: on_gpus.py MODE. Trains on simulated GPUs, and at its exit prints what became of the NCCL communicators."""

import atexit
import json
import os
import sys
from datetime import timedelta

mode, rank = sys.argv[1], int(os.environ["RANK"])


@atexit.register
def report():
    ours = [[one.device.index, one.options._timeout.seconds, one.ending] for one in nccl.communicators if one.is_ours]
    os.write(1, f"{json.dumps([rank, engine.device.index, dist_backend, ours])}\n".encode())


# The report comes last only if it is registered before anything else, torch included.
import simulated
import torch
import torch.distributed as dist
from simulated import nccl
from support import Regression, regression_batches, start

simulated.install()
if mode == "own_device":
    torch.cuda.set_device(1 - rank)
if mode == "same_device":
    torch.cuda.set_device(1)
if mode == "own_group":
    dist.init_process_group("nccl", timeout=timedelta(seconds=77))
engine = start(Regression(), 3, torch.optim.AdamW)
dist_backend = dist.get_backend()
engine.backward(engine(**regression_batches(1)[0]))
engine.step()
if mode == "own_group":
    dist.destroy_process_group()
if mode == "fail":
    raise ZeroDivisionError
