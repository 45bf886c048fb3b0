"""Times whole steps of the TRL example under DeepSpeed, or under Drawbar if `drawbar as-deepspeed` runs this.

It takes the arguments of llama_step.py, and uses the stage, the dtype, the ranks, the steps and the config's keys.
"""

import json
import resource
import runpy
import statistics
import sys
import tempfile
import time
from itertools import pairwise
from pathlib import Path
from typing import Any

import deepspeed
import dialogues
import transformers as hf
import trl
from launch import spawn

EXAMPLE = Path(__file__).resolve().parents[2] / "examples"
WARM_UP_STEPS = 2


class Clock(hf.TrainerCallback):
    def __init__(self) -> None:
        self.step_ends: list[float] = []

    def on_step_end(self, *_: Any, **__: Any) -> None:
        self.step_ends.append(time.perf_counter())

    def on_train_end(self, _: Any, state: Any, *__: Any, train_dataloader: Any, **___: Any) -> None:
        result = {
            "step_ms": 1e3 * statistics.fmean(b - a for a, b in pairwise(self.step_ends[WARM_UP_STEPS - 1 :])),
            "loss": [line["loss"] for line in state.log_history if "loss" in line][-1],
            "peak_mb": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss // 1024,
        }
        shares = dialogues.shares(list(train_dataloader))
        if state.is_world_process_zero:
            print("\nRESULT", json.dumps(result | shares), flush=True)


def run(_rank: int) -> None:
    peer, _, dtype, _, steps, keys = sys.argv[1:]
    config = json.loads((EXAMPLE / "zero3.json").read_text()) | json.loads(keys)
    config["zero_optimization"]["stage"] = int(peer[-1])
    hf.trainer.DEFAULT_CALLBACKS.append(Clock)
    # DeepSpeed needs this call and --use_cpu to run on CPUs.
    deepspeed.init_distributed()
    with tempfile.TemporaryDirectory() as folder:
        (config_file := Path(folder, "config.json")).write_text(json.dumps(config))
        options = {"deepspeed": config_file, "data": EXAMPLE / "chat.jsonl", "output_dir": folder, "use_cpu": True}
        options |= {"bf16": dtype == "bf16", "max_steps": WARM_UP_STEPS + int(steps), "save_strategy": "no"}
        sys.argv[1:] = [f"--{name}={value}" for name, value in options.items()]
        vars(trl)["SFTTrainer"] = type("SFTTrainer", (trl.SFTTrainer,), {"save_model": lambda _: None})
        runpy.run_path(str(EXAMPLE / "sft.py"), run_name="__main__")


if __name__ == "__main__":
    spawn(run, int(sys.argv[4]))
