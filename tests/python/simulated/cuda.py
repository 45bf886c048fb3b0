"""Fills in what torch.cuda lacks in a torch for CPUs."""

import os
import sys
from types import SimpleNamespace

import simulated_backend as native
import torch


def set_device(device):
    native.set_device(torch.device("cuda", device) if isinstance(device, int) else torch.device(device))


def exchange_device(index):
    before = native.current_device()
    if index >= 0:
        set_device(index)
    return before


def get_rng_state(device="cuda"):
    return native.generator().get_state()


def set_rng_state(state, device="cuda"):
    native.generator().set_state(state)


def install():
    count = int(os.environ.get("SIMULATED_GPUS", "4"))
    functions = {
        **dict.fromkeys(["is_available", "is_initialized", "is_bf16_supported"], lambda *_, **__: True),
        **dict.fromkeys(["init", "_lazy_init", "empty_cache", "is_current_stream_capturing"], lambda: None),
        **dict.fromkeys(["manual_seed", "manual_seed_all"], native.generator().manual_seed),
        **dict.fromkeys(["_exchange_device", "_maybe_exchange_device"], exchange_device),
        "_initialized": True,
        "device_count": lambda: count,
        "current_device": native.current_device,
        "set_device": set_device,
        "synchronize": lambda device=None: native.synchronize(),
        "get_device_properties": lambda device=None: SimpleNamespace(name="simulated", major=9, minor=0, uuid=device),
        "memory_allocated": lambda device=None: native.allocated_bytes(),
        "get_rng_state": get_rng_state,
        "set_rng_state": set_rng_state,
        "get_rng_state_all": lambda: [get_rng_state()],
        "set_rng_state_all": lambda states: set_rng_state(states[0]),
    }
    for module in torch.cuda, torch.cuda.random:
        vars(module).update(functions)
    torch.version.cuda = "13.0"
    torch.cuda.nccl.version = lambda: (2, 32, 3)  # torch logs it with any failed collective
    sys.modules["bitsandbytes"] = None  # peft would import it, and it would load its own CUDA code
