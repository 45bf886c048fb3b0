"""One of 4 ranks on 2 hosts. It holds each stage to one process, and prints the bytes that a step has sent."""

import json
from pathlib import Path

import torch
import torch.distributed as dist
from support import Regression, assert_same_weights, own_share, seeded, sgd, start, train_alone

import drawbar

WIDTH, STEPS = 501, 3  # no number of ranks divides a tensor


def sent_bytes():
    dist.barrier()
    return int(Path("/sys/class/net/wire/statistics/tx_bytes").read_text())


drawbar.init_distributed()
batches = [{"x": x, "y": x[:, :1]} for x in seeded(lambda: torch.randn(STEPS, 8, WIDTH))]
reference = seeded(lambda: Regression(WIDTH))
train_alone(reference, sgd(reference.parameters()), batches)
sent = []
for stage, shard_size in (0, 0), (1, 0), (2, 2), (3, 2), (3, 0):
    zero = {"stage": stage, "zero_hpz_partition_size": shard_size}
    keys = {"train_batch_size": 8, "gradient_accumulation_steps": 2, "zero_optimization": zero}
    engine = start(seeded(lambda: Regression(WIDTH)), stage, **keys)
    before = sent_bytes()
    for own in map(own_share, batches):
        for x, y in zip(own["x"].chunk(2), own["y"].chunk(2), strict=True):
            engine.backward(engine(x, y))
            engine.step()
    sent.append((sent_bytes() - before) / STEPS / sum(p.nbytes for p in reference.parameters()))
    assert_same_weights(engine, reference, 1e-5)
print(json.dumps(sent))
