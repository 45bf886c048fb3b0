"""Times a whole bf16 step of DeepSpeed's CPUAdam on all cores, like ../optimizer.cpp."""

import statistics
import time

import torch
from deepspeed.ops.adam import DeepSpeedCPUAdam

ELEMENTS = 64 << 20
WARM_UP_STEPS = 2
TIMED_STEPS = 7


def main() -> None:
    master = torch.nn.Parameter(torch.randn(ELEMENTS))
    master.grad = torch.randn(ELEMENTS)
    weight, gradient = torch.randn(ELEMENTS).bfloat16(), torch.randn(ELEMENTS).bfloat16()
    optimizer = DeepSpeedCPUAdam([master])

    times = []
    for _ in range(WARM_UP_STEPS + TIMED_STEPS):
        start = time.perf_counter()
        master.grad.copy_(gradient)
        torch.nn.utils.clip_grad_norm_([master], 1.0)
        optimizer.step()
        weight.copy_(master.detach())
        times.append(time.perf_counter() - start)
    milliseconds = 1e3 * statistics.median(times[WARM_UP_STEPS:])
    print(f"DeepSpeedCPUAdam: with bf16 cast, clip, write-back {milliseconds:.0f} ms")


if __name__ == "__main__":
    main()
