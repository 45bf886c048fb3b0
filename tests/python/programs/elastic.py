"""usage: elastic.py LOG. The manual's loop for a job that loses hosts. On three, it waits to lose one."""

import json
import sys
import time

import torch
import torch.distributed as dist
from support import BATCH, SGD, Regression, mean_over_ranks, regression_batches, seeded

import drawbar

STEPS = 9
SAMPLES = [{"x": x, "y": y} for batch in regression_batches() for x, y in zip(batch["x"], batch["y"], strict=True)]
CONFIG = {"train_batch_size": BATCH, "train_micro_batch_size_per_gpu": 1, "gradient_clipping": 0, "optimizer": SGD}
CONFIG |= {"zero_optimization": {"stage": 3}, "checkpoint": {"use_node_local_storage": True}}

if __name__ == "__main__":
    engine, _, loader, _ = drawbar.initialize(model=seeded(Regression), training_data=SAMPLES, config=CONFIG)
    engine.load_checkpoint("run")
    losses = []
    while engine.global_steps < STEPS:
        for batch in loader:
            losses.append(engine.backward(engine(**batch)))
            engine.step()
            if not engine.was_step_applied():
                continue
            loss = mean_over_ranks(torch.stack(losses).sum())
            losses.clear()
            if engine.global_rank == 0:
                with open(sys.argv[1], "a") as log:
                    print(json.dumps([engine.global_steps, dist.get_world_size(), loss]), file=log)
            if engine.global_steps % 2 == 0:
                engine.save_checkpoint("run", keep=2)
            if engine.global_steps == STEPS:
                break
            time.sleep(1 if dist.get_world_size() == 3 and engine.global_steps >= 3 else 0)
