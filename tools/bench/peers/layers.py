"""Times DeepSpeed's MoE layer and sparse-embedding step on 2 ranks of one thread each, like ../layers.cpp."""

import argparse
import statistics
import time
from collections.abc import Callable
from functools import partial

import torch
from launch import spawn
from torch import nn

TABLE_ROWS = 2_000_000


class SparseModel(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.table = nn.EmbeddingBag(TABLE_ROWS, 64, mode="sum", sparse=True)

    def forward(self, rows: torch.Tensor) -> torch.Tensor:
        return self.table(rows).square().mean()


def report(rank: int, name: str, work: Callable[[], None]) -> None:
    """Prints the median of 10 calls, after 2 to warm up."""
    times = []
    for _ in range(12):
        start = time.perf_counter()
        work()
        times.append(time.perf_counter() - start)
    if rank == 0:
        print(f"RESULT {name}: {1e3 * statistics.median(times[2:]):.1f} ms", flush=True)


def run(dtype: torch.dtype, rank: int) -> None:
    torch.set_num_threads(1)
    import deepspeed
    from deepspeed.moe.layer import MoE

    deepspeed.init_distributed("gloo")

    expert = nn.Sequential(nn.Linear(256, 1024), nn.GELU(), nn.Linear(1024, 256))
    moe = MoE(256, expert, num_experts=8, ep_size=2, k=2, capacity_factor=1.25).to(dtype)
    moe.set_deepspeed_parallelism()
    tokens = torch.randn(2048, 256).to(dtype).requires_grad_()

    def moe_pass() -> None:
        output, auxiliary_loss, _ = moe(tokens)
        (output.float().square().mean() + auxiliary_loss).backward()

    report(rank, "MoE forward and backward", moe_pass)

    model = SparseModel()
    optimizer = torch.optim.SparseAdam(list(model.parameters()))
    config = {"train_batch_size": 4096, "sparse_gradients": True, "gradient_clipping": 0}
    engine, *_ = deepspeed.initialize(model=model, optimizer=optimizer, config=config)

    def sparse_step() -> None:
        engine.backward(engine(torch.randint(0, TABLE_ROWS, (2048, 16))))
        engine.step()

    report(rank, "sparse step", sparse_step)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dtype", nargs="?", choices=["fp32", "bf16"], default="bf16", help="of the MoE layer")
    dtype = torch.float32 if parser.parse_args().dtype == "fp32" else torch.bfloat16
    spawn(partial(run, dtype), ranks=2)


if __name__ == "__main__":
    main()
