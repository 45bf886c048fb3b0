"""The command `drawbar plan`. The C++ command reads the options, and hands them on in the order of `Request`."""

import contextlib
import functools
import importlib
import itertools
import json
import sys
from collections.abc import Iterator
from typing import NamedTuple

import torch

from drawbar._config.resolved import TYPES, resolve_for_weights
from drawbar._config.source import read_config
from drawbar._engine.quantized import scales_of
from drawbar._errors import InputError
from drawbar._memory.choices import FILLED_SHARE, Config, FailedPass, Job
from drawbar._memory.machine import free_bytes, parse_bytes, show_bytes
from drawbar._memory.models import batch_for, meta_model
from drawbar._memory.step_time import Choice
from drawbar._mesh.mesh import Shape

_BATCH_KEYS = "train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"
_LEFT_TO_TRAINER = {
    "gradient_clipping": "auto",
    "optimizer": {"type": "AdamW", "params": dict.fromkeys(["lr", "betas", "eps", "weight_decay"], "auto")},
}
OTHER_CHOICES = 4


class Request(NamedTuple):
    """An option that was not given is empty or 0."""

    model: str
    config: str
    memory: str
    dtype: str
    nvme_path: str
    ranks: int
    hosts: int
    tokens: int
    batch: int
    lora_rank: int
    is_4_bit: int
    is_on_gpu: int


def _starting_config(request: Request) -> Config:
    """Returns it with a global batch. Where nothing gives one, a rank has one sample in a step."""
    config: Config = json.loads(read_config(request.config or _LEFT_TO_TRAINER).json(""))
    if not isinstance(config.get("zero_optimization"), dict):
        config["zero_optimization"] = {}
    config["zero_optimization"]["stage"] = 3
    config.pop("sharding", None)
    given = {key: config.pop(key) for key in _BATCH_KEYS if key in config}
    given = {key: value for key, value in given.items() if value not in ("auto", None)}
    if request.ranks % request.hosts:
        raise InputError(f"--hosts is {request.hosts}; give a number that divides the {request.ranks} ranks")
    if request.batch % (ranks := max(request.ranks // Shape.of(read_config(config)).ranks_per_sample, 1)):
        raise InputError(
            f"--batch is {request.batch}; give a multiple of the {ranks} ranks, or a --config with sequence or tensor "
            "parallelism"
        )
    if request.batch:
        given = {"train_batch_size": request.batch}
    if not given.keys() & _BATCH_KEYS[:2]:
        given["train_micro_batch_size_per_gpu"] = 1
    if request.dtype in ("bf16", "fp16"):
        config |= {name: config.get(name, {}) | {"enabled": name == request.dtype} for name in ("bf16", "fp16")}
    return given | config | ({"device": "cuda"} if request.is_on_gpu else {})


def _job_for(request: Request) -> Job:
    config = _starting_config(request)
    dtype = TYPES.get(request.dtype) or resolve_for_weights(config).cast_type()
    # The process's own memory is measured, so it gets the packages that a job has.
    importlib.import_module("transformers")
    with contextlib.suppress(ImportError):
        importlib.import_module("transformers.trainer")
    model = meta_model(request.model, dtype, request.lora_rank, bool(request.is_4_bit))
    tokens = request.tokens
    if batch_for(model, 1, 1) is None:
        raise InputError(
            f"{request.model}: it does not read tokens; call drawbar.estimate_memory with a batch of yours"
        )
    blocks = (config["zero_optimization"].get(key) or {} for key in ("offload_optimizer", "offload_param"))
    path = request.nvme_path or next((block["nvme_path"] for block in blocks if block.get("nvme_path")), "drawbar-swap")
    # transformers loads a quantized model whole on every rank, even at stage 3.
    scales = [scale.values for module in model.modules() for scale in scales_of(module)]
    loaded = sum(tensor.nbytes for tensor in (*model.parameters(), *scales)) if request.is_4_bit else 0
    return Job(
        model, config, request.ranks, tokens, functools.partial(batch_for, model, tokens), path, loaded, request.hosts
    )


def _all_choices(job: Job) -> list[Choice]:
    places = ["cpu", "nvme"] if job.is_on_gpu else ["nvme"]
    offloads = [("none", "none"), *(pair for to in places for pair in ((to, "none"), ("none", to), (to, to)))]
    layouts = [
        (mesh, size)
        for mesh in job.meshes()
        for size in range(1, job.samples(mesh) + 1)
        # Sharing out a sample is worth its exchanges only where a single one is too much.
        if job.samples(mesh) % size == 0 and (size == 1 or mesh.ranks_per_sample == 1 or mesh == job.mesh)
    ]
    return job.choices(offloads, [False, True], layouts)


def _report(job: Job, choices: list[Choice], budget: int) -> Choice:
    fitting = job.fitting(choices, budget)
    if (best := next(fitting, None)) is None:
        least = min((one for one in choices if one.micro_batch == 1), key=job.peak)
        needed = int(job.peak(least) / FILLED_SHARE) + 5 * 10**6
        raise InputError(
            f"nothing fits in {show_bytes(budget)}. The least that would is {show_bytes(needed)}, with {least}:\n"
            f"{_table(job, least)}\nA plan fills at most {FILLED_SHARE:.0%} of the memory. "
            "More ranks, fewer tokens, or LoRA on a 4-bit base would take less."
        )
    dtype = str(next(p.dtype for p in job.model.parameters() if p.is_floating_point())).removeprefix("torch.")
    lines = [f"With the model in {dtype}, the fastest that fits in {show_bytes(budget)} a rank is {best}:"]
    lines += [_table(job, best), "Slower or as fast, and smaller:"]
    for other in itertools.islice(_ever_smaller(job, fitting, job.peak(best)), OTHER_CHOICES):
        slowdown = job.seconds(other) / job.seconds(best)
        lines.append(f"{show_bytes(job.peak(other)):>10}  about {slowdown:.2f} times the time  {other}")
    print("\n".join(lines if len(lines) > 3 else lines[:2]), file=sys.stderr)
    return best


def _table(job: Job, choice: Choice) -> str:
    is_more = job.peak(choice) > job.estimate(choice).total
    return str(job.estimate(choice)) + f"\n{'loading':<12}{show_bytes(job.peak(choice)):>10}" * is_more


def _ever_smaller(job: Job, choices: Iterator[Choice], size: float) -> Iterator[Choice]:
    for choice in choices:
        if job.peak(choice) < 0.97 * size:
            size = job.peak(choice)
            yield choice


def main(request: Request) -> int:
    try:
        if request.is_on_gpu and not request.memory and not torch.cuda.is_available():
            raise InputError("there is no GPU here; give its size with --memory")
        own = (
            torch.cuda.mem_get_info()[1] if request.is_on_gpu and not request.memory else free_bytes() // request.ranks
        )
        budget = parse_bytes(request.memory) if request.memory else own
        job = _job_for(request)
        config = job.config_for(best := _report(job, _all_choices(job), budget))
    except ModuleNotFoundError as error:
        print(f"error: this plan needs the package {error.name}; install it with pip", file=sys.stderr)
        return 2
    except FailedPass as error:
        print(f"error: {request.model}: {error}; if that is more than its context, lower --tokens", file=sys.stderr)
        return 2
    except InputError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    batch = job.global_batch, best.micro_batch, job.samples(best.mesh) // best.micro_batch
    print(json.dumps(config | dict(zip(_BATCH_KEYS, batch, strict=True)), indent=2))
    return 0


if __name__ == "__main__":
    sys.exit(main(Request._make([*sys.argv[1:6], *map(int, sys.argv[6:])])))
