"""Times whole bf16 steps of DeepSpeed's CPUAdam and of published optimizers on all cores, like ../optimizer.cpp."""

import statistics
import time
from collections.abc import Callable

import torch
from deepspeed.ops.adam import DeepSpeedCPUAdam
from prodigyopt import Prodigy
from schedulefree import AdamWScheduleFree

WARM_UP_STEPS = 2
TIMED_STEPS = 7
MakeOptimizer = Callable[[list[torch.nn.Parameter]], torch.optim.Optimizer]


def step_milliseconds(make: MakeOptimizer, shapes: list[tuple[int, ...]]) -> float:
    masters = [torch.nn.Parameter(torch.randn(shape)) for shape in shapes]
    weights = [torch.randn(shape).bfloat16() for shape in shapes]
    gradients = [torch.randn(shape).bfloat16() for shape in shapes]
    wide_gradients = [torch.zeros(shape) for shape in shapes]
    for master, gradient in zip(masters, wide_gradients, strict=True):
        master.grad = gradient
    optimizer = make(masters)
    if isinstance(optimizer, AdamWScheduleFree):
        optimizer.train()

    times = []
    for _ in range(WARM_UP_STEPS + TIMED_STEPS):
        start = time.perf_counter()
        for wide, gradient in zip(wide_gradients, gradients, strict=True):
            wide.copy_(gradient)
        torch.nn.utils.clip_grad_norm_(masters, 1.0)
        optimizer.step()
        for weight, master in zip(weights, masters, strict=True):
            weight.copy_(master.detach())
        times.append(time.perf_counter() - start)
    return 1e3 * statistics.median(times[WARM_UP_STEPS:])


def main() -> None:
    adam = step_milliseconds(DeepSpeedCPUAdam, [(64 << 20,)])
    print(f"DeepSpeedCPUAdam: with bf16 cast, clip, write-back {adam:.0f} ms")
    references: dict[str, MakeOptimizer] = {
        "Adafactor": torch.optim.Adafactor,
        "ScheduleFreeAdamW": AdamWScheduleFree,
        "Prodigy": Prodigy,
    }
    for name, make in references.items():
        print(f"{name}: with bf16 cast, clip, write-back {step_milliseconds(make, [(2048, 2048)] * 16):.0f} ms")


if __name__ == "__main__":
    main()
