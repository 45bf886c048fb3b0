"""The names and config keys that DeepSpeed's newer clients use do what those expect."""

import copy
import csv
import json
import math
import time
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from support import (
    BATCH,
    SGD,
    Regression,
    assert_close,
    assert_same_weights,
    config_for,
    own_share,
    regression_batches,
    seeded,
    sgd,
    train,
    train_alone,
)
from torch import nn

import drawbar

drawbar.as_deepspeed()

import deepspeed
from deepspeed.runtime.zero.offload_config import OffloadDeviceEnum, OffloadStateTypeEnum
from deepspeed.utils import zero_to_fp32
from deepspeed.utils.timer import SynchronizedWallClockTimer


def start(model, stage, **more):
    return deepspeed.initialize(model=model, config=config_for(stage, optimizer=SGD, **more))[0]


@pytest.mark.parametrize("is_own", [False, True])
@pytest.mark.parametrize("stage", [0, 2, 3])
def test_optimizer_step_updates_once_and_leaves_the_scheduler_to_the_loop(stage, is_own):
    def halving(optimizer):
        return torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)

    reference = seeded(Regression)
    train_alone(reference, alone := sgd(reference.parameters()), regression_batches(), halving(alone))
    model = seeded(Regression)
    config = config_for(stage, optimizer=SGD, gradient_accumulation_steps=2)
    own = sgd(model.parameters()) if is_own else None
    engine, optimizer, _, scheduler = deepspeed.initialize(
        model=model, optimizer=own, lr_scheduler=halving, config=config
    )
    for batch in regression_batches():
        for half in 0, 1:
            engine.backward(engine(**{key: rows.chunk(2)[half] for key, rows in own_share(batch).items()}))
        optimizer.step()
        optimizer.step()
        scheduler.step()
        optimizer.zero_grad()
    assert engine.global_steps == 4
    assert_same_weights(engine, reference)
    with pytest.raises(drawbar.Error, match="takes no closure"):
        optimizer.step(lambda: None)


@pytest.mark.parametrize("stage", [1, 2, 3])
def test_coalesced_backward_calls_make_one_step(stage):
    reference = seeded(Regression)
    expected = train_alone(reference, sgd(reference.parameters()), regression_batches())
    engine = start(seeded(Regression), stage, gradient_accumulation_steps=2)
    for batch in regression_batches():
        with engine.coalesce_grad_reduction():
            for half in 0, 1:
                engine.backward(engine(**{key: rows.chunk(2)[half] for key, rows in own_share(batch).items()}))
            with pytest.raises(drawbar.Error, match="after that context"):
                engine.step()
        engine.step()
    assert engine.global_steps == len(expected)
    assert_same_weights(engine, reference)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_torch_autocast_computes_in_16_bits_on_fp32_weights(dtype):
    # Without a loss scale, these gradients would vanish in fp16.
    factor = 2.0**-24
    reference, batch = seeded(Regression), regression_batches()[0]
    reference(**batch).mul(factor).backward()
    engine = start(seeded(Regression), 2, torch_autocast={"enabled": True, "dtype": str(dtype)[6:]})
    types = []
    engine.head.register_forward_hook(lambda head, _, output: types.extend([head.weight.dtype, output.dtype]))
    engine.backward(engine(**own_share(batch)) * factor)
    assert types == [torch.float32, dtype]
    assert_close(drawbar.safe_get_full_grad(engine.head.weight) / factor, reference.head.weight.grad / factor, 0.03)
    with deepspeed.runtime.engine.autocast_if_enabled(engine):
        assert engine.head(batch["x"]).dtype == dtype


class Router(nn.Module):
    _keep_in_fp32_modules_strict = ("offset",)

    def __init__(self):
        super().__init__()
        self.gate = nn.Linear(7, 7)
        self.offset = nn.Parameter(torch.full((7,), 10.001))
        self.register_buffer("offset_limit", torch.ones(7, dtype=torch.bfloat16))

    def forward(self, x):
        return (self.gate(x.to(self.gate.weight.dtype)) + self.offset).sum()


@pytest.mark.parametrize("way", ["stage 2", "zero.Init"])
@pytest.mark.parametrize("patterns", ["auto", ["0.*set"], []])
def test_the_named_modules_stay_in_fp32(patterns, way):
    precision = {"type": "bf16", "params": {"compute": "native"}}
    keys = {"precision": precision, "data_types": {"keep_in_fp32_modules": patterns}}
    with deepspeed.zero.Init(config_dict_or_path=keys, enabled=way == "zero.Init"):
        model = nn.Sequential(Router())
    engine = start(model, 3 if way == "zero.Init" else 2, **keys)
    engine.backward(engine(torch.ones(1, 7)))
    engine.step()
    kept_type = torch.float32 if patterns else torch.bfloat16
    router = model[0]
    assert [router.gate.weight.dtype, router.offset.dtype] == [torch.bfloat16, kept_type]
    assert router.offset_limit.dtype == kept_type
    if patterns:
        with drawbar.GatheredParameters(router.offset):
            assert_close(router.offset, torch.full((7,), 10.001 - 0.05 * (1 + 0.1 * 10.001)), 2e-6)


def test_the_programs_events_reach_the_monitors(shared_folder):
    place = {"enabled": True, "output_path": shared_folder, "job_name": "job"}
    engine = start(Regression(), 2, csv_monitor=place, tensorboard=place)
    engine.monitor.write_events([("Eval/my loss", torch.tensor(0.5), 3), ('../=1,"2"', 7, 4)])
    # The engine sees no loss when the program runs backward itself.
    engine(**own_share(regression_batches()[0])).backward()
    engine.step()
    engine.monitor.write_events([("Eval/my loss", 0.25, 6)])
    dist.barrier()
    folder = shared_folder / "job"
    tables = {file.name: list(csv.reader(file.read_text().splitlines())) for file in folder.glob("*.csv")}
    assert tables["Eval_my_loss.csv"] == [["step", "my loss"], ["3", "0.5"], ["6", "0.25"]]
    assert tables['.._=1,"2".csv'] == [["step", '\'=1,"2"'], ["4", "7"]]
    assert tables["Train_Samples_lr.csv"] == [["step", "lr"], [str(BATCH), "0.05"]]
    assert [file.read_bytes().count(b"Eval/my loss") for file in folder.glob("events.*")] == [2]


def history_in(folder):
    """Reads an offline run's log, which has records in LevelDB's format. This run's are all within the first block."""
    from wandb.proto.wandb_internal_pb2 import Record

    (file,) = Path(folder).glob("wandb/offline-run-*/*.wandb")
    data, rows = file.read_bytes()[7:], []
    while data:
        end = 7 + int.from_bytes(data[4:6], "little")
        record, data = Record.FromString(data[7:end]), data[end:]
        if record.HasField("history"):
            rows.append({item.key or item.nested_key[0]: json.loads(item.value_json) for item in record.history.item})
    return rows


def test_the_wandb_block_logs_the_engines_figures_and_the_programs(tmp_path, monkeypatch):
    import wandb

    for name, value in {"MODE": "offline", "ERROR_REPORTING": "false", "CONSOLE": "off", "SILENT": "true"}.items():
        monkeypatch.setenv(f"WANDB_{name}", value)
    for name in "DIR", "CACHE_DIR", "CONFIG_DIR":
        monkeypatch.setenv(f"WANDB_{name}", str(tmp_path))
    engine = start(seeded(Regression), 2, wandb={"enabled": True, "project": "mine", "group": "ours"})
    losses = train(engine, regression_batches(2))
    engine.monitor.write_events([("late", 0.5, 1)])
    assert (wandb.run is not None) == (dist.get_rank() == 0)
    if wandb.run:
        assert (wandb.run.project, wandb.run.group) == ("mine", "ours")
        wandb.teardown()
        rows = history_in(tmp_path)
        assert [row["_step"] for row in rows] == [BATCH, 2 * BATCH]
        assert_close([row["Train/Samples/train_loss"] for row in rows], losses)
        assert (rows[1]["late"], rows[1]["late_step"]) == (0.5, 1)


def test_lightnings_summary_and_converter_find_what_they_read(shared_folder):
    engine = start(seeded(Regression), 3)
    assert engine.blocks[0].weight.partition_numel() == math.ceil(49 / dist.get_world_size())
    engine.save_checkpoint(shared_folder, "checkpoint", {"epoch": 5})
    stage = torch.load(zero_to_fp32.get_optim_files(shared_folder / "checkpoint")[0])["optimizer_state_dict"]
    file = zero_to_fp32.get_model_state_file(shared_folder / "checkpoint", stage["zero_stage"])
    assert torch.load(file) == {"epoch": 5}


def test_training_goes_on_round_offload_states():
    reference = seeded(Regression)
    expected = train_alone(reference, sgd(reference.parameters()), regression_batches())
    engine = start(seeded(Regression), 3, tensor_parallel={"autotp_size": 1})
    losses = train(engine, regression_batches()[:2])
    engine.optimizer.offload_states(include=list(OffloadStateTypeEnum), device=OffloadDeviceEnum.cpu, pin_memory=True)
    engine.reload_states(non_blocking=True)
    assert_close(losses + train(engine, regression_batches()[2:]), expected)


def test_timers_count_milliseconds(monkeypatch):
    monkeypatch.setattr(time, "perf_counter", iter([1, 1.5, 4, 4.25]).__next__)
    timers = SynchronizedWallClockTimer()
    for _ in range(2):
        timers("step").start()
        timers("step").stop()
    monkeypatch.undo()
    assert (timers("step").mean(), copy.copy(timers("step")).elapsed_total()) == (375, 750)
    assert (timers("step").elapsed(), timers("step").elapsed()) == (250, 0)
