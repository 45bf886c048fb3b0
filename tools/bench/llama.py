"""Times a step of transformers' Llama, at the size of SmolLM2-135M, under Drawbar's Python package and its peers.

Run it with a Python that has the peers' packages (docs/performance.md), after `tools/dev python -c ""`.
"""

import argparse
import os
import re
import resource
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

from runs import BUILD, DRAWBAR, RANKS, fastest_type, output_of, print_progress, print_table

BATCH = 4
CONTEXT = 128
WARM_UP_STEPS = 2
TIMED_STEPS = 5
SHAPE = {
    "num_hidden_layers": 30,
    "hidden_size": 576,
    "intermediate_size": 1536,
    "num_attention_heads": 9,
    "num_key_value_heads": 3,
    "vocab_size": 49152,
    "tie_word_embeddings": True,
}
RUNS = ("drawbar 2", "deepspeed 2", "drawbar 3", "deepspeed 3", "ddp 0")


def engine_step(package: str, stage: int, precision: str, make_model: Callable[[], Any]) -> Callable[[Any], None]:
    from transformers.integrations import HfDeepSpeedConfig

    library: Any = __import__(package)
    config = {
        "train_batch_size": BATCH,
        "gradient_clipping": 1.0,
        "optimizer": {"type": "AdamW", "params": {"lr": 1e-4, "weight_decay": 0.1}},
        "bf16": {"enabled": precision == "bf16"},
        "zero_optimization": {"stage": stage},
    }
    library.init_distributed()
    # While this lives, transformers makes a model under DeepSpeed's zero.Init, as its users do.
    announcement = HfDeepSpeedConfig(config) if package == "deepspeed" else None
    model = make_model()
    del announcement
    engine = library.initialize(model=model, model_parameters=model.parameters(), config=config)[0]

    def step(tokens: Any) -> None:
        engine.backward(engine(input_ids=tokens, labels=tokens).loss)
        engine.step()

    return step


def ddp_step(precision: str, model: Any) -> Callable[[Any], None]:
    import torch

    wrapped = torch.nn.parallel.DistributedDataParallel(model, gradient_as_bucket_view=True)
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, weight_decay=0.1, fused=True)

    def step(tokens: Any) -> None:
        with torch.autocast("cpu", torch.bfloat16, enabled=precision == "bf16"):
            loss = wrapped(input_ids=tokens, labels=tokens).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return step


def run_rank(run: str, precision: str) -> None:
    import torch
    from transformers import AutoModelForCausalLM, LlamaConfig

    def make_model() -> Any:
        return AutoModelForCausalLM.from_config(LlamaConfig(**SHAPE, use_cache=False))

    torch.distributed.init_process_group("gloo")
    package, stage = run.split()
    step = (
        ddp_step(precision, make_model())
        if package == "ddp"
        else engine_step(package, int(stage), precision, make_model)
    )
    times = []
    for tokens in torch.randint(256, (WARM_UP_STEPS + TIMED_STEPS, BATCH // RANKS, CONTEXT)):
        start = time.perf_counter()
        step(tokens)
        times.append(time.perf_counter() - start)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(f"RESULT {1e3 * statistics.median(times[WARM_UP_STEPS:])} {peak}\n", end="", flush=True)
    torch.distributed.destroy_process_group()


def measure(run: str, precision: str) -> tuple[float, float]:
    """The milliseconds of a step and the peak MiB, of the rank with the most."""
    print_progress(f"timing {run}")
    # DeepSpeed compiles its operators with the programs of this Python's environment.
    path = f"{os.path.dirname(sys.executable)}{os.pathsep}{os.environ['PATH']}"
    variables = {"PATH": path, "PYTHONPATH": str(BUILD / "python"), "DS_ACCELERATOR": "cpu", "LOCAL_SIZE": str(RANKS)}
    command = [str(DRAWBAR), "launch", f"--ranks={RANKS}", "--", sys.executable, "-B", __file__]
    output = output_of([*command, f"--rank-of={run}", f"--precision={precision}"], os.environ | variables)
    times, peaks = zip(*(map(float, line) for line in re.findall(r"RESULT (\S+) (\S+)", output)), strict=True)
    return max(times), max(peaks)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--precision", choices=("bf16", "fp32"), help="by default, the one that this CPU is faster in")
    parser.add_argument("--repeats", type=int, default=3, help="each figure is the median of so many runs")
    parser.add_argument("--rank-of", help=argparse.SUPPRESS)
    args = parser.parse_args()
    precision = args.precision or fastest_type()
    if args.rank_of:
        return run_rank(args.rank_of, precision)

    rounds = [{run: measure(run, precision) for run in RUNS} for _ in range(args.repeats)]
    results = {run: [statistics.median(one[run][figure] for one in rounds) for figure in (0, 1)] for run in RUNS}
    rows = []
    for stage in 2, 3:
        (own_ms, own_peak), (peer_ms, peer_peak) = results[f"drawbar {stage}"], results[f"deepspeed {stage}"]
        ddp_ms = results["ddp 0"][0]
        times = [f"{own_ms:.0f}", f"{peer_ms:.0f} ({peer_ms / own_ms:.2f})", f"{ddp_ms:.0f} ({ddp_ms / own_ms:.2f})"]
        rows.append([f"ZeRO-{stage}", *times, f"{own_peak:.0f} ({own_peak / peer_peak:.2f})", f"{peer_peak:.0f}"])
    print_table(
        [f"In {precision}", "Drawbar, ms", "DeepSpeed (ratio)", "DDP (ratio)", "Drawbar, MiB (ratio)", "DeepSpeed"],
        rows,
    )


if __name__ == "__main__":
    main()
