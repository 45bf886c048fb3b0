"""usage: kills.py FOLDER KILLS. Kills two ranks again and again while they save, and has each new pair check its load.

The ranks are forked, since importing torch takes longer than all the rest.
"""

import contextlib
import itertools
import os
import random
import shutil
import signal
import sys
import time
import traceback
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn

import drawbar

WAYS = list(itertools.product(["keep", "tag", "folders"], [False, True]))


def newest_of(folder):
    """As under Trainer, a folder checkpoint-N has one save. One that was killed early has nothing to load."""
    return sorted(folder.glob("checkpoint-*"), key=lambda one: -int(one.name.partition("-")[2]))


def resume_and_save(folder, way, is_decoupled, stage, least_step, report):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(64, 64).requires_grad_(False), nn.Linear(64, 64, bias=False))
    nn.init.zeros_(model[1].weight)
    config = {"train_batch_size": 2, "gradient_clipping": 0, "optimizer": {"type": "SGD", "params": {"lr": 1}}}
    config |= {"zero_optimization": {"stage": stage}, "checkpoint": {"writer": {"decoupled": is_decoupled}}}
    engine = drawbar.initialize(model=model, config=config)[0]
    state = next(filter(None, (engine.load_checkpoint(one)[1] for one in newest_of(folder) or [folder])), {"step": 0})
    # Each step has taken 1 from every weight.
    assert state["step"] == engine.global_steps >= least_step, (state, engine.global_steps, least_step)
    assert drawbar.safe_get_full_fp32_param(model[1].weight).eq(-engine.global_steps).all()
    safe_step = engine.global_steps
    while True:
        os.write(report, b"%d\n" % safe_step)
        safe_step = engine.global_steps
        engine.backward(model[1](torch.eye(64)).sum())
        engine.step()
        own = folder / f"checkpoint-{engine.global_steps}" if way == "folders" else folder
        engine.save_checkpoint(
            own, "last" if way == "tag" else None, {"step": engine.global_steps}, keep=int(way == "keep")
        )
        safe_step += not is_decoupled
        for older in newest_of(folder) if dist.get_rank() == 0 else ():
            if older != own:
                shutil.rmtree(older)


def fork_rank(rank, store, *arguments):
    if process := os.fork():
        return process
    try:
        os.environ["LOCAL_RANK"] = str(rank)
        dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
        resume_and_save(*arguments)
    except BaseException:
        traceback.print_exc()
    os._exit(1)


def main(root, kills):
    chance, safe_steps, unfinished = random.Random(0), dict.fromkeys(WAYS, 0), 0
    # What torch imports for its first optimizer is slow too.
    torch.optim.SGD([torch.zeros(1)])
    # The last round only checks what the kills before it have left.
    for number, way in zip(range(kills + len(WAYS)), itertools.cycle(WAYS)):
        folder, (reader, writer) = root / "-".join(map(str, way)), os.pipe()
        arguments = root / f"store-{number}", folder, *way, chance.choice([0, 2, 3]), safe_steps[way], writer
        ranks = [fork_rank(rank, *arguments) for rank in (0, 1)]
        os.close(writer)
        with open(reader) as reports:
            try:
                lines = [reports.readline(), reports.readline()]
                assert all(lines), f"the run {folder.name} has not resumed after {number} kills"
                time.sleep(chance.uniform(0, 0.1))
            finally:
                for process in chance.sample(ranks, 2):
                    with contextlib.suppress(ProcessLookupError):
                        os.kill(process, signal.SIGKILL)
                statuses = [os.waitpid(process, 0)[1] for process in ranks]
                # LLVM's OpenMP leaves such a file for each process that is killed.
                for process in ranks:
                    Path(f"/dev/shm/__KMP_REGISTERED_LIB_{process}_{os.getuid()}").unlink(missing_ok=True)
            assert signal.SIGKILL in statuses, f"the run {folder.name} has failed by itself"
            safe_steps[way] = max(map(int, [*lines, *reports]))
        unfinished += any(folder.rglob("*.part"))
    print(unfinished, min(safe_steps.values()))


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
