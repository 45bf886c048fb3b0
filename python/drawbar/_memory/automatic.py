"""Applies `"stage": "auto"` with the memory that is free."""

import dataclasses
import functools
import json
from collections.abc import MutableMapping
from typing import Any

import torch
from torch import nn

from drawbar import _C
from drawbar._memory.choices import FailedPass, Job
from drawbar._memory.estimate import resolve_for_estimate
from drawbar._memory.machine import free_bytes, resident_bytes, show_bytes
from drawbar._memory.models import batch_for
from drawbar._memory.step_time import Choice
from drawbar._parallel.distributed import device_type, from_all_ranks

_STAGE = "zero_optimization.stage"


def choose_stage(source: _C.Config, given: Any, model: nn.Module, ranks: int) -> None:
    """Writes the fastest settings that fit into the config, if its stage is "auto". All ranks call."""
    zero = given.get("zero_optimization") if isinstance(given, MutableMapping) else None
    # Accelerate has put a number in its place, which the stand-in has marked.
    is_marked = isinstance(zero, dict) and getattr(zero.get("stage"), "is_auto", False)
    if source.json(_STAGE) != '"auto"' and not is_marked:
        return
    config = json.loads(source.json(""))
    config["zero_optimization"]["stage"] = 3
    if config.get("device", "auto") == "auto":
        config["device"] = device_type()
    tokens = resolve_for_estimate(config, ranks).get("zero_optimization.planned_tokens", 1024)
    tokens = min(tokens, getattr(getattr(model, "config", None), "max_position_embeddings", tokens))
    job = Job(model, config, ranks, tokens, functools.partial(batch_for, model, tokens))
    budget = min(from_all_ranks(_budget(job)))
    # Each rank has measured its own process, so they might not agree.
    choice = from_all_ranks(_best_choice(job, budget) if _C.rank() == 0 else None)[0]
    assert choice is not None
    for key, block in job.config_for(choice).items():
        if key in ("zero_optimization", "activation_checkpointing"):
            source.set(key, json.dumps(block))
    # Accelerate and Trainer read the stage from there when they save.
    if is_marked and zero is not None:
        zero["stage"] = choice.stage


def _budget(job: Job) -> int:
    if job.is_on_gpu:
        free, total = torch.cuda.mem_get_info()
        return min(total, free + torch.cuda.memory_reserved()) // (1 if _C.has_own_gpu() else _C.local_world_size())
    return free_bytes() // _C.local_world_size() + resident_bytes()


def _best_choice(job: Job, budget: int) -> Choice:
    """It keeps the config's batch, for which the program has made its loader, and any offload and checkpointing."""
    try:
        return _best_with_batches(job, budget)
    except FailedPass as error:
        _C.note(f'"stage": "auto" cannot tell the activations, since {error}')
        return _best_with_batches(dataclasses.replace(job, make_batch=lambda _: None), budget)


def _best_with_batches(job: Job, budget: int) -> Choice:
    zero, reads_tokens = job.config["zero_optimization"], job.make_batch(1) is not None
    own = [(zero.get(key) or {}).get("device", "none") for key in ("offload_optimizer", "offload_param")]
    places = [[place, "cpu"] if place == "none" and job.is_on_gpu else [place] for place in own]
    must_recompute = job.config.get("activation_checkpointing", {}).get("enabled") is True
    recomputes = [True] if must_recompute else [False, *[True] * reads_tokens]
    choices = job.choices(
        [(one, other) for one in places[0] for other in places[1]], recomputes, [(job.mesh, job.micro_batch)]
    )
    # Where the activations are not known, half of the memory is left to them.
    best = next(job.fitting(choices, budget if reads_tokens else budget // 2), None)
    choice = best or min(choices, key=lambda one: job.estimate(one).total)
    batch = f"samples of {job.tokens} tokens" if reads_tokens else "all but the activations, which get half"
    size = f"about {show_bytes(job.estimate(choice).total)} of {show_bytes(budget)}"
    line = f'"stage": "auto" has chosen {choice}: {size}, for {batch}'
    _C.note(line) if best else _C.warn(f"{line}; that is the least, and may not fit (`drawbar plan` has more choices)")
    return choice
