"""usage: on_mesh.py MODEL TOKENS STEPS CONFIG... Trains on one rank of Drawbar, under each config in turn."""

import json
import statistics
import sys
import time
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from training import take_peak_mb
from transformers import AutoConfig, AutoModelForCausalLM

import drawbar

WARM_UP_STEPS = 2
SENT = Path("/sys/class/net/wire/statistics/tx_bytes")  # two_hosts makes this interface


def sent_bytes() -> int:
    dist.barrier()
    return int(SENT.read_text()) if SENT.exists() else 0


def saved_bytes(engine: Any, rows: torch.Tensor) -> int:
    """Returns the size of all that a forward keeps for backward, but for the weights."""
    storages = {}

    def count(tensor: torch.Tensor) -> torch.Tensor:
        storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
        loss = engine(input_ids=rows, labels=rows, use_cache=False).loss
    weights = {p.untyped_storage().data_ptr() for p in engine.parameters()}
    engine.backward(loss)
    return sum(size for address, size in storages.items() if address not in weights)


def measure(architecture: dict[str, Any], tokens: int, steps: int, config: dict[str, Any]) -> dict[str, float]:
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**architecture))
    batches = torch.randint(model.config.vocab_size, (WARM_UP_STEPS + steps, config["train_batch_size"], tokens))
    model_bytes = sum(p.nbytes for p in model.parameters())
    engine = drawbar.initialize(model=model, config=config)[0]
    times, sent = [], []
    take_peak_mb()
    for batch in batches:
        own = batch.chunk(engine.dp_world_size)[dist.get_rank(engine.data_parallel_group)]
        sent.append(sent_bytes())
        start = time.perf_counter()
        for rows in own.chunk(engine.gradient_accumulation_steps()):
            engine.backward(engine(input_ids=rows, labels=rows, use_cache=False).loss)
            engine.step()
        dist.barrier()
        times.append(time.perf_counter() - start)
    return {
        "step_ms": 1e3 * statistics.median(times[WARM_UP_STEPS:]),
        "sent_mb": (sent_bytes() - sent[WARM_UP_STEPS]) / steps / 1e6,
        "model_mb": model_bytes / 1e6,
        "peak_mb": take_peak_mb(),
        "saved_mb": saved_bytes(engine, rows) / 2**20,
    }


if __name__ == "__main__":
    architecture, tokens, steps, *configs = map(json.loads, sys.argv[1:])
    drawbar.init_distributed()
    results = [measure(architecture, tokens, steps, config) for config in configs]
    if dist.get_rank() == 0:
        print("RESULT", json.dumps(results), flush=True)
