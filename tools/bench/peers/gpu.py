"""Times Drawbar and eager PyTorch in turn on one GPU, in bf16: the optimizer's step, and a whole step of a Llama."""

import argparse
import gc
import statistics
import time
from collections.abc import Callable
from typing import Any

import torch
from dialogues import GLOBAL_BATCH, padded
from transformers import AutoModelForCausalLM, LlamaConfig

import drawbar

WARM_UP_STEPS, TIMED_STEPS = 3, 10
# The bytes that a step moves for each element: the norm reads its gradient; the update reads that again, reads and
# writes three fp32 arrays, and writes the weight. Drawbar's own search for writes through `.data` is not counted.
ADAM_BYTES = 30
LLAMA_1B = {
    "num_hidden_layers": 22,
    "hidden_size": 2048,
    "intermediate_size": 5632,
    "num_attention_heads": 32,
    "num_key_value_heads": 4,
    "vocab_size": 32000,
}
TINY = {"num_hidden_layers": 2, "hidden_size": 64, "intermediate_size": 96, "num_attention_heads": 2, "vocab_size": 256}


def median_ms(work: Callable[[], object], before: Callable[[], object] = tuple) -> float:
    times = []
    for _ in range(WARM_UP_STEPS + TIMED_STEPS):
        before()
        wait()
        began = time.perf_counter()
        work()
        wait()
        times.append(time.perf_counter() - began)
    return 1e3 * statistics.median(times[WARM_UP_STEPS:])


def wait() -> None:
    if torch.cuda.is_available():
        torch.cuda.synchronize()


def engine_for(model: Any) -> Any:
    config = {
        "train_batch_size": 1,
        "gradient_clipping": 1.0,
        "optimizer": {"type": "AdamW", "params": {"lr": 1e-4}},
        "bf16": {"enabled": True},
        "zero_optimization": {"stage": 2},
    }
    return drawbar.initialize(model=model, config=config)[0]


def torch_step(model: Any, optimizer: Any) -> None:
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()


def compare_adam(elements: int, device: str) -> None:
    def make_model() -> Any:
        return torch.nn.ParameterList(torch.rand(elements // 16, device=device) for _ in range(16))

    source, target = torch.zeros(2, elements, device=device)
    bandwidth = 2 * source.nbytes / median_ms(lambda: target.copy_(source)) / 1e6
    # PyTorch's optimizer runs in fp32 throughout, which spares it the casts that Drawbar's step includes.
    model = make_model()
    sum(p.sum() for p in model).backward()
    optimizer = torch.optim.AdamW(model.parameters(), fused=True)
    peer = median_ms(lambda: torch_step(model, optimizer))
    engine = engine_for(make_model())
    own = median_ms(engine.step, before=lambda: engine.backward(sum(p.sum() for p in engine.module)))
    print(f"Adam: {own:.2f} ms, {ADAM_BYTES * elements / own / 1e6 / bandwidth:.0%} of {bandwidth:.0f} GB/s")
    print(f"torch's fused AdamW with clipping: {peer:.2f} ms, a ratio of {peer / own:.2f}")


def llama_step(shape: dict[str, int], batch: dict[str, Any], has_engine: bool) -> tuple[float, float]:
    """Returns the milliseconds of a step, and the peak GPU memory in GiB."""
    tokens = batch["input_ids"]
    gc.collect()
    if tokens.is_cuda:
        torch.cuda.reset_peak_memory_stats()
    with tokens.device:
        model = AutoModelForCausalLM.from_config(LlamaConfig(**shape, use_cache=False))
    engine = engine_for(model) if has_engine else None
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)

    def step() -> None:
        if engine is not None:
            engine.backward(engine(**batch).loss)
            engine.step()
            return
        with torch.autocast(tokens.device.type, torch.bfloat16):
            loss = model(**batch).loss
        loss.backward()
        torch_step(model, optimizer)
        optimizer.zero_grad()

    return median_ms(step), torch.cuda.max_memory_allocated() / 2**30 if tokens.is_cuda else float("nan")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rehearse", action="store_true", help="try the script out on the CPU, at a tiny size")
    rehearses = parser.parse_args().rehearse
    device = "cpu" if rehearses else "cuda"
    print("No GPU" if rehearses else torch.cuda.get_device_name(), "with torch", torch.__version__)
    compare_adam(1 << (16 if rehearses else 30), device)
    shape, tokens = TINY if rehearses else LLAMA_1B, torch.randint(256, (8, 16 if rehearses else 1024), device=device)
    dialogues = {key: rows.to(device) for key, rows in padded(shape["vocab_size"], 0, GLOBAL_BATCH).items()}
    for rows, batch in {"full rows": {"input_ids": tokens, "labels": tokens}, "dialogues": dialogues}.items():
        peer_ms, peer_peak = llama_step(shape, batch, False)
        print(f"Llama on {rows}, eager PyTorch: {peer_ms:.1f} ms in {peer_peak:.1f} GiB")
        ms, peak = llama_step(shape, batch, True)
        print(f"Drawbar: {ms:.1f} ms ({peer_ms / ms:.2f} times as fast) in {peak / peer_peak:.2f} of that memory")


if __name__ == "__main__":
    main()
