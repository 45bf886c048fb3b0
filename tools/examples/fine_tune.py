"""Fine-tunes a language model of transformers on a text. Ctrl-C saves and stops, and the same command goes on.

torchrun --nproc-per-node 2 fine_tune.py book.txt run
"""

import argparse
from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import drawbar

CONTEXT = 128
HELD_OUT_SAMPLES = 8
CONFIG = {
    "train_batch_size": 4,
    "gradient_clipping": 1.0,
    "bf16": {"enabled": True},
    "zero_optimization": {"stage": 3},
    "optimizer": {"type": "AdamW", "params": {"lr": 1e-4, "weight_decay": 0.01}},
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("out", type=Path, help="a folder for the checkpoints and the tuned model")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=100)
    args = parser.parse_args()

    tokenizer = AutoTokenizer.from_pretrained(args.model)
    tokens = torch.tensor(tokenizer(args.text.read_text(encoding="utf-8-sig"), verbose=False).input_ids)
    samples = tokens.unfold(0, CONTEXT, CONTEXT)
    training, held_out = samples[:-HELD_OUT_SAMPLES], samples[-HELD_OUT_SAMPLES:]
    model = AutoModelForCausalLM.from_pretrained(args.model).train()

    engine, _, loader, _ = drawbar.initialize(model=model, config=CONFIG, training_data=training)
    assert loader is not None
    engine.load_checkpoint(args.out / "checkpoints")
    drawbar.catch_stop_signals()

    def report(line: str) -> None:
        if engine.global_rank == 0:
            print(f"step {engine.global_steps}: {line}", flush=True)

    while engine.global_steps < args.steps:
        for batch in loader:
            loss = engine(input_ids=batch, labels=batch, use_cache=False).loss
            engine.backward(loss)
            engine.step()
            report(f"loss {loss.item():.3f}")
            if signal := engine.stop_signal():
                report(f"saved {engine.save_checkpoint(args.out / 'checkpoints', keep=1)}")
                raise SystemExit(128 + signal)
            if engine.global_steps == args.steps:
                break

    engine.eval()
    with torch.no_grad():
        report(f"held-out loss {engine(input_ids=held_out, labels=held_out).loss.item():.3f}")
    if state := engine.full_state_dict():
        model.save_pretrained(args.out / "model", state_dict=state)
        tokenizer.save_pretrained(args.out / "model")


if __name__ == "__main__":
    main()
