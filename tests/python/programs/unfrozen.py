"""Unfreezes a layer, runs the loss's own backward, and reads a gradient's norm on rank 0 alone.

That works only if the backward has reduced the gradients, which it does only for the sole engine of a process.
"""

import torch.distributed as dist
from support import Regression, assert_close, own_share, regression_batches, seeded, start

plain, model, batch = seeded(Regression), seeded(Regression), regression_batches(1)[0]
model.blocks[0].requires_grad_(False)
engine = start(model, 2, communication={"params": {"timeout_s": 60}})
model.requires_grad_(True)
plain(**batch).backward()
engine(**own_share(batch)).backward()
if dist.get_rank() == 0:
    assert_close(model.blocks[0].weight.grad.norm(), plain.blocks[0].weight.grad.norm(), 1e-6)
    print("read alone")
dist.barrier()
