"""Checks a GPT-2 folder against Hugging Face's own code: the tokenizer's ids, and the loss after a short fine-tune.

It needs `transformers` and `torch`. The run is stopped half-way by SIGTERM, resumed, exported and sampled.
"""

import argparse
import json
import random
import signal
import subprocess
import tempfile
import time
import unicodedata
from array import array
from pathlib import Path

import torch
from runs import DRAWBAR, output_of
from transformers import AutoModelForCausalLM, AutoTokenizer

CONTEXT = 64
STEPS = 8


def mixed_unicode() -> str:
    """Returns random words from all of Unicode 15, mixed with the cases that GPT-2's pattern treats specially."""
    assigned = [chr(code) for code in range(0x20000) if unicodedata.category(chr(code)) not in ("Cn", "Cs")]
    special = [
        *" \n\t\x0b\x0c\x1c\x85\xa0\u180e\u2028\u3000'",
        "  ",
        "'s",
        "'LL",
        " 123",
        "<|endoftext|>",
        "<|",
        "e\u0301",
    ]
    generator = random.Random(0)
    starts = (generator.randrange(len(assigned)) for _ in range(100_000))
    text = "".join("".join(assigned[at : at + generator.randrange(4)]) + generator.choice(special) for at in starts)
    return "x" + text.replace("\r", "")


def check_ids(model: Path, name: str, text: str, folder: Path) -> None:
    source, tokens = folder / f"{name}.txt", folder / f"{name}.bin"
    source.write_text(text)
    output_of([str(DRAWBAR), "tokenize", f"--model={model}", f"--data={source}", f"--out={tokens}"])
    ours = list(array("H", tokens.read_bytes()))
    theirs = AutoTokenizer.from_pretrained(model)(text, verbose=False)["input_ids"]
    if ours != theirs:
        raise SystemExit(f"the ids of {name} differ")
    print(f"{name}: the same {len(ours)} ids", flush=True)


def fine_tune(args: argparse.Namespace, folder: Path) -> float:
    """Fine-tunes, with a stop and a resume half-way. Returns the final validation loss."""
    metrics = folder / "metrics.jsonl"
    flags = {"model": args.model, "data": args.text, "val-data": folder / "held.txt", "metrics": metrics}
    flags |= {"ranks": 2, "steps": STEPS, "context": CONTEXT, "batch": 4, "out": folder / "run"}
    command = [str(DRAWBAR), "train", str(args.config), "--resume", *(f"--{key}={flags[key]}" for key in flags)]
    with subprocess.Popen(command) as run:
        while run.poll() is None and not (metrics.exists() and metrics.read_text().count("\n") >= STEPS // 2):
            time.sleep(0.05)
        run.send_signal(signal.SIGTERM)
    if run.returncode != 128 + signal.SIGTERM:
        raise SystemExit(f"the stopped run ended with {run.returncode}")
    subprocess.run(command, check=True)
    lines = [json.loads(line) for line in metrics.read_text().splitlines()]
    if [line["step"] for line in lines] != list(range(1, STEPS + 1)):
        raise SystemExit("the resumed run repeated or left out a step")
    return float(lines[-1]["val_loss"])


def their_loss(model: Path, text: str) -> float:
    ids = torch.tensor(AutoTokenizer.from_pretrained(model)(text, verbose=False)["input_ids"])
    samples = ids.unfold(0, CONTEXT + 1, CONTEXT)
    with torch.no_grad():
        logits = AutoModelForCausalLM.from_pretrained(model).eval()(samples[:, :-1]).logits
    return float(torch.nn.functional.cross_entropy(logits.flatten(0, 1), samples[:, 1:].flatten()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in "model", "text", "config":
        parser.add_argument(name, type=Path)
    args = parser.parse_args()
    text = args.text.read_text()
    with tempfile.TemporaryDirectory() as scratch:
        folder, held_out = Path(scratch), text[-4000:]
        check_ids(args.model, "text", text, folder)
        check_ids(args.model, "unicode", mixed_unicode(), folder)
        (folder / "held.txt").write_text(held_out)
        ours = fine_tune(args, folder)
        output_of([str(DRAWBAR), "export", str(folder / "run"), str(folder / "export")])
        print(output_of([str(DRAWBAR), "sample", str(folder / "export"), "--prompt=ROMEO:", "--tokens=20"]))
        before, theirs = their_loss(args.model, held_out), their_loss(folder / "export", held_out)
    print(f"loss before {before:.6f}; after: Drawbar {ours:.6f}, transformers {theirs:.6f}")
    if abs(ours - theirs) > 1e-3:
        raise SystemExit("the losses differ")


if __name__ == "__main__":
    main()
