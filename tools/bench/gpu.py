"""Times Drawbar and eager PyTorch in turn on one GPU, in bf16: the optimizer's step, and a whole step of gpt2."""

import argparse
import statistics
import time
from collections.abc import Callable

import torch
from runs import BUILD, WARM_UP_STEPS, adamw_config, output_of, results_in, train

ELEMENTS = 64 << 20
ADAM_BYTES = 30
LAYERS, HEADS, WIDTH, CONTEXT, VOCABULARY = 12, 12, 768, 128, 50257


def median_ms(work: Callable[[], None], repeats: int) -> float:
    times = []
    for _ in range(WARM_UP_STEPS + repeats):
        began = time.perf_counter()
        work()
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        times.append(time.perf_counter() - began)
    return 1e3 * statistics.median(times[WARM_UP_STEPS:])


def torch_adam_ms(repeats: int) -> float:
    """In fp32 throughout, which spares it the casts that Drawbar's step includes."""
    weight = torch.nn.Parameter(torch.rand(ELEMENTS))
    weight.grad = torch.rand(ELEMENTS)
    optimizer = torch.optim.AdamW([weight], fused=True)

    def step() -> None:
        torch.nn.utils.clip_grad_norm_([weight], 1.0)
        optimizer.step()

    return median_ms(step, repeats)


def torch_gpt2_ms(batch: int, repeats: int) -> float:
    nn = torch.nn
    tokens, positions = nn.Embedding(VOCABULARY, WIDTH), nn.Embedding(CONTEXT, WIDTH)
    block = nn.TransformerEncoderLayer(WIDTH, HEADS, 4 * WIDTH, 0, nn.GELU("tanh"), batch_first=True, norm_first=True)
    blocks = nn.TransformerEncoder(block, LAYERS, nn.LayerNorm(WIDTH), enable_nested_tensor=False)
    weights = list(nn.ModuleList([tokens, positions, blocks]).parameters())
    optimizer = torch.optim.AdamW(weights, fused=True)
    samples = torch.randint(256, (batch, CONTEXT + 1))
    future = nn.Transformer.generate_square_subsequent_mask(CONTEXT)

    def step() -> None:
        with torch.autocast(samples.device.type, torch.bfloat16):
            hidden = blocks(tokens(samples[:, :-1]) + positions.weight, future, is_causal=True)
            logits = nn.functional.linear(hidden, tokens.weight)
            loss = nn.functional.cross_entropy(logits.flatten(0, 1), samples[:, 1:].flatten())
        loss.backward()
        nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        optimizer.zero_grad()

    return median_ms(step, repeats)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda", help="cpu tries the script out where there is no GPU")
    parser.add_argument("--batch", type=int, default=32)
    parser.add_argument("--repeats", type=int, default=20)
    args = parser.parse_args()
    torch.set_default_device(args.device)
    print(torch.cuda.get_device_name() if args.device == "cuda" else "No GPU", "with torch", torch.__version__)

    ours = results_in(output_of([str(BUILD / "bin/bench_optimizer")]))
    adam, bandwidth, peer = ours["Adam, ms"], ours["bandwidth, GB/s"], torch_adam_ms(args.repeats)
    share = ADAM_BYTES * ELEMENTS / (adam * 1e6) / bandwidth
    print(f"Adam: {adam:.3f} ms, {share:.0%} of {bandwidth:.0f} GB/s (target 85%); Lamb: {ours['Lamb, ms']:.3f} ms")
    print(f"torch's fused AdamW with clipping: {peer:.3f} ms, a ratio of {peer / adam:.2f} (target above 1)")

    config = adamw_config(args.batch, stage=2, precision="bf16")
    metrics = train(config, model="gpt2", device=args.device, steps=WARM_UP_STEPS + args.repeats)
    step = statistics.median(float(line["step_ms"]) for line in metrics[WARM_UP_STEPS:])
    peer = torch_gpt2_ms(args.batch, args.repeats)
    print(f"gpt2: {step:.1f} ms; eager PyTorch: {peer:.1f} ms, a ratio of {peer / step:.2f} (target above 1)")


if __name__ == "__main__":
    main()
