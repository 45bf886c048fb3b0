"""usage: last_save.py MODE FOLDER. Ends with a save, in the way that MODE names."""

import os
import sys
import threading
import time
from pathlib import Path

import torch
from support import Regression, regression_batches, seeded, start, train

import drawbar

mode, folder = sys.argv[1], Path(sys.argv[2])
engine = start(seeded(Regression), 3, checkpoint={"writer": {"decoupled": True}})
train(engine, regression_batches(1))
if mode == "workers":
    drawbar.catch_stop_signals()
    loaders = (
        engine.deepspeed_io(torch.ones(600), num_local_io_workers=1),
        torch.utils.data.DataLoader(range(600), num_workers=1),
    )
    for number, _ in enumerate(zip(*loaders, strict=False)):
        if engine.stop_signal():
            break
        if number == 0 and engine.global_rank == 0:
            print("running", flush=True)
        time.sleep(0.2)
    time.sleep(0.5)  # a worker's death would show now
if mode == "lost":
    # A pipe that nobody reads holds rank 1's file back until the program has ended, and cannot be synced.
    pipe = folder / "global_step1.part/rank-1.safetensors.part"
    if engine.global_rank == 1:
        pipe.parent.mkdir()
        os.mkfifo(pipe)
        threading.Timer(1, pipe.read_bytes).start()
engine.save_checkpoint(folder)
