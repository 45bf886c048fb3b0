"""Runs each named job on 2 ranks under `drawbar as-deepspeed`, and compares it with one process without DeepSpeed.

Run it with the Python of a venv in which Drawbar and the jobs' clients are installed.
"""

import argparse
import json
import re
import shutil
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import torch
from children import JobError, free_port, own_children, start, wait_for
from inputs import write_inputs
from safetensors.torch import load_file

RANKS = 2
STEPS = 3
MICRO_BATCH = 2
# Every client takes the flags of transformers' TrainingArguments.
FLAGS = (
    f"--max_steps {STEPS} --gradient_accumulation_steps 2 --learning_rate 1e-3 --adam_epsilon 1e-6 --logging_steps 1 "
    f"--save_steps {STEPS} --gradient_checkpointing true --bf16 false --fp16 false --report_to none"
)
PREFIX = "drawbar as-deepspeed"
LAUNCHER = f"deepspeed --num_gpus {RANKS}"


class Job(NamedTuple):
    """A job's command is prefixed by `alone` for one process, and by `on_ranks` for several. All split at spaces."""

    command: str
    alone: str = "python"
    on_ranks: str = LAUNCHER


JOBS = {
    "trainer": Job("trainer.py"),
    "sft": Job("trl_sft.py"),
    "lora": Job("trl_sft.py --use_peft --lora_target_modules all-linear --lora_dropout 0"),
    "embeddings": Job("embeddings.py"),
    "llamafactory": Job(
        "llamafactory-cli train --stage sft --do_train --finetuning_type full --model_name_or_path base "
        "--dataset_dir . --dataset chats --template chatml",
        alone="env",
        on_ranks=f"env FORCE_TORCHRUN=1 NPROC_PER_NODE={RANKS}",
    ),
    "swift": Job(
        "swift sft --tuner_type full --model base --model_type llama --template chatml --torch_dtype float32 "
        "--dataset chats.json --add_version false --check_model false --dataloader_num_workers 0",
        alone="env",
        on_ranks=f"env NPROC_PER_NODE={RANKS}",
    ),
}
SELF_CHECKING = {"lightning": "lightning_tools.py"}


def logged(output: Path, key: str) -> list[float]:
    history = json.loads((output / f"checkpoint-{STEPS}/trainer_state.json").read_text())["log_history"]
    return [entry[key] for entry in history if key in entry]


def saved_weights(output: Path) -> dict[str, torch.Tensor]:
    files = (output / f"checkpoint-{STEPS}").glob("*.safetensors")
    return {name: weight for file in files for name, weight in load_file(file).items()}


def compare(ranks: Path, alone: Path) -> None:
    # Only Drawbar's engine writes these files, one for each rank, so they prove that it ran.
    shards = sorted(file.name for file in ranks.glob(f"checkpoint-{STEPS}/global_step*/**/rank-*.safetensors"))
    if shards != [f"rank-{rank}.safetensors" for rank in range(RANKS)]:
        raise JobError(f"the checkpoint should have a file of Drawbar's for each rank, but has {shards}")
    # Adam hides a wrong scale of the gradients, which their norm shows. Some clients round to 4 decimals.
    for key in "loss", "grad_norm":
        found, expected = logged(ranks, key), logged(alone, key)
        if len(expected) != STEPS:
            raise JobError(f"one process logged {key} {len(expected)} times in {STEPS} steps")
        torch.testing.assert_close(found, expected, rtol=1e-5, atol=1.5e-4, msg=f"{key} is {found}, not {expected}")
    if not (weights := saved_weights(alone)):
        raise JobError("one process saved no weights")
    # A step moves a weight by about the learning rate.
    torch.testing.assert_close(saved_weights(ranks), weights, rtol=0, atol=1e-4)


def train_and_compare(job: Job, folder: Path) -> str:
    words = f"{job.command} {FLAGS} --per_device_train_batch_size"
    on_ranks = f"{PREFIX} {job.on_ranks} {words} {MICRO_BATCH} --deepspeed zero3.json --output_dir ranks"
    alone = f"{job.alone} {words} {MICRO_BATCH * RANKS} --output_dir alone"
    runs = start(on_ranks, folder, MASTER_PORT=free_port()), start(alone, folder)
    log, _ = map(wait_for, runs)
    compare(folder / "ranks", folder / "alone")
    losses = " ".join(f"{loss:.4f}" for loss in logged(folder / "ranks", "loss"))
    # A new release of a client may keep its own layers, which changes no result.
    return "\n  ".join([f"equals one process, with losses {losses}", *re.findall("fused layers: .*", log)])


def check(name: str, folder: Path) -> str:
    """Runs one job, and returns a summary of its result."""
    try:
        with own_children():
            if name in JOBS:
                return train_and_compare(JOBS[name], folder)
            wait_for(start(f"{PREFIX} {LAUNCHER} {SELF_CHECKING[name]}", folder))
            return "passes its own checks"
    finally:
        for output in "ranks", "alone":
            shutil.rmtree(folder / output, ignore_errors=True)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("jobs", nargs="+", choices=[*JOBS, *SELF_CHECKING])
    names = parser.parse_args().jobs
    status = 0
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        shutil.copytree(Path(__file__).with_name("jobs"), folder, dirs_exist_ok=True)
        write_inputs(folder)
        for name in names:
            try:
                print(f"{name}: {check(name, folder)}", flush=True)
            except (JobError, AssertionError, FileNotFoundError) as error:
                print(f"{name}: FAILED: {error}", flush=True)
                status = 1
    return status


if __name__ == "__main__":
    sys.exit(main())
