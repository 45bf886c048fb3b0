"""get_accelerator(): this rank's kind of device. What it does not define is torch.cuda's or torch.cpu's."""

import functools
import os
import resource
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from drawbar._errors import refuse
from drawbar._parallel.distributed import device_type


class Accelerator:
    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, name: str) -> Any:
        is_cpu_type = self._name == "cpu" and name.endswith("Tensor")
        return getattr(torch if is_cpu_type else getattr(torch, self._name), name)

    def device_name(self, device_index: int | None = None) -> str:
        return self._name if device_index is None or self._name == "cpu" else f"{self._name}:{device_index}"

    def device(self, device_index: int | None = None) -> torch.device:
        return torch.device(self.device_name(device_index))

    def range_push(self, msg: str) -> None:
        if self._name == "cuda":
            torch.cuda.nvtx.range_push(msg)

    def range_pop(self) -> None:
        if self._name == "cuda":
            torch.cuda.nvtx.range_pop()

    def current_device_name(self) -> str:
        return self.device_name(self.current_device())

    def communication_backend_name(self) -> str:
        return "gloo" if self._name == "cpu" else "nccl"

    def on_accelerator(self, tensor: Tensor) -> bool:
        return tensor.device.type == self._name

    def pin_memory(self, tensor: Tensor, align_bytes: int = 1) -> Tensor:
        return tensor if self._name == "cpu" else tensor.pin_memory()

    def is_bf16_supported(self) -> bool:
        return self._name == "cpu" or torch.cuda.is_bf16_supported()

    def is_fp16_supported(self) -> bool:
        return True

    def is_triton_supported(self) -> bool:
        return False

    def is_synchronized_device(self) -> bool:
        return self._name == "cpu"

    def supported_dtypes(self) -> list[torch.dtype]:
        return [torch.float32, torch.float16] + [torch.bfloat16] * self.is_bf16_supported()

    def get_compile_backend(self) -> str:
        return "inductor"


class Cpu(Accelerator):
    def current_device(self) -> str:
        return "cpu"

    def device_count(self) -> int:
        """Returns the number of ranks on this host."""
        return int(os.environ.get("LOCAL_SIZE") or os.environ.get("LOCAL_WORLD_SIZE") or 1)

    def manual_seed(self, seed: int) -> None:
        torch.manual_seed(seed)

    def initial_seed(self) -> int:
        return torch.initial_seed()

    def get_rng_state(self, device_index: int | None = None) -> Tensor:
        return torch.get_rng_state()

    def set_rng_state(self, new_state: Tensor, device_index: int | None = None) -> None:
        torch.set_rng_state(new_state)

    def empty_cache(self) -> None:
        """There is nothing to do, since torch caches no memory on a CPU."""

    def memory_allocated(self, device_index: int | None = None) -> int:
        """Returns the resident size of this process."""
        return int(Path("/proc/self/statm").read_text().split()[1]) * resource.getpagesize()

    def max_memory_allocated(self, device_index: int | None = None) -> int:
        return 1024 * int(Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0])

    def reset_peak_memory_stats(self, device_index: int | None = None) -> None:
        Path("/proc/self/clear_refs").write_text("5")

    def total_memory(self, device_index: int | None = None) -> int:
        return os.sysconf("SC_PHYS_PAGES") * resource.getpagesize()

    def available_memory(self, device_index: int | None = None) -> int:
        return os.sysconf("SC_AVPHYS_PAGES") * resource.getpagesize()

    manual_seed_all = manual_seed
    memory_reserved = memory_allocated
    max_memory_reserved = max_memory_allocated
    reset_max_memory_allocated = reset_peak_memory_stats


class Cuda(Accelerator):
    def total_memory(self, device_index: int | None = None) -> int:
        return int(torch.cuda.get_device_properties(device_index).total_memory)

    def available_memory(self, device_index: int | None = None) -> int:
        return int(torch.cuda.mem_get_info(device_index)[0])


@functools.cache
def get_accelerator() -> Accelerator:
    name = device_type()
    if name not in ("cpu", "cuda"):
        refuse(f'accelerator "{name}"', "set DS_ACCELERATOR to cpu or cuda")
    return Cpu(name) if name == "cpu" else Cuda(name)


def is_current_accelerator_supported() -> bool:
    return device_type() in ("cpu", "cuda")
