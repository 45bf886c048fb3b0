"""Frozen weights at stage 3, offload to NVMe, and the estimate."""

import copy
import re
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from safetensors.torch import load_file
from support import (
    BATCH,
    SGD,
    Regression,
    assert_close,
    assert_same_weights,
    check_against_one_process,
    config_for,
    regression_batches,
    seeded,
    sgd,
    train,
    train_alone,
)
from torch import nn

import drawbar
from drawbar._zero import units as _units

drawbar.as_deepspeed()

import deepspeed
from deepspeed.utils import zero_to_fp32


def with_nvme(config, folder):
    offload = {"device": "nvme", "nvme_path": str(folder)}
    return config | {
        "zero_optimization": config["zero_optimization"] | {"offload_optimizer": offload, "offload_param": offload}
    }


def partly_frozen():
    model = Regression()
    for block in model.blocks:
        block.weight.requires_grad_(False)
    return model


def peak_growth(work):
    """In MiB."""

    def figure(name):
        return int(re.search(rf"{name}:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024

    Path("/proc/self/clear_refs").write_text("5")
    before = figure("VmRSS")
    work()
    return figure("VmHWM") - before


def test_frozen_weights_are_sharded_and_can_be_changed():
    engine, reference = check_against_one_process(partly_frozen, regression_batches(), 3)
    weight = engine.module.blocks[1].weight
    assert not engine._native.has_values(weight)
    with drawbar.GatheredParameters(weight, modifier_rank=1):
        weight.data.add_(dist.get_rank())
    with drawbar.GatheredParameters(weight):
        assert torch.equal(weight, reference.blocks[1].weight + 1)


class Language(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.body, self.head = nn.Embedding(20, 7), Regression(), nn.Linear(7, 20)
        del self.body.head

    def get_input_embeddings(self):
        return self.table

    def get_output_embeddings(self):
        return self.head

    def forward(self, tokens):
        return F.cross_entropy(self.head(self.body.features(self.table(tokens))), (tokens + 1) % 20)


def test_a_large_embedding_and_head_are_units(monkeypatch):
    monkeypatch.setattr(_units, "LARGE_TABLE", 140)
    engine, _ = check_against_one_process(Language, [{"tokens": torch.arange(BATCH) + step} for step in range(3)], 3)
    assert not engine.module.table.weight.ds_persist and not engine.module.head.weight.ds_persist


def test_a_deepspeed_script_on_nvme_trains_resumes_and_exports(shared_folder):
    reference = seeded(partly_frozen)
    batches = regression_batches()
    expected = train_alone(reference, sgd(p for p in reference.parameters() if p.requires_grad), batches)

    def start(config, seed):
        with deepspeed.zero.Init(config_dict_or_path=config):
            model = seeded(partly_frozen, seed)
        return deepspeed.initialize(model=model, config=config)[0]

    plain = config_for(3, optimizer=SGD)
    engine = start(with_nvme(plain, shared_folder / "nvme"), 0)
    for step in 0, 1:
        assert_close(train(engine, [batches[step]]), [expected[step]])
        engine.save_checkpoint(shared_folder / "run")
    assert {file.stat().st_nlink for file in shared_folder.glob("run/*/frozen-*")} == {2}
    resumed = start(plain, 1)
    resumed.load_checkpoint(shared_folder / "run")
    assert train(resumed, batches[2:]) == train(engine, batches[2:])

    engine.save_checkpoint(shared_folder / "run")
    engine.save_16bit_model(shared_folder / "model")
    engine.save_weights(shared_folder / "model/model.safetensors")
    for state in (
        torch.load(shared_folder / "model/pytorch_model.bin", mmap=True),
        load_file(shared_folder / "model/model.safetensors"),
        zero_to_fp32.get_fp32_state_dict_from_zero_checkpoint(shared_folder / "run"),
        engine._zero3_consolidated_16bit_state_dict() or reference.state_dict(),
    ):
        assert_close(state, dict(reference.state_dict()))
    other = start(plain, 2)
    other.load_weights(shared_folder / "model/model.safetensors")
    assert_same_weights(other, reference)


def test_no_rank_holds_the_model_from_its_making_to_its_export(shared_folder, monkeypatch):
    monkeypatch.setattr("drawbar._zero.init.MOST_WHOLE_BYTES", 0)
    config = with_nvme(config_for(3, optimizer=SGD), shared_folder)
    del config["zero_optimization"]["reduce_bucket_size"]

    def run(depth):
        with deepspeed.zero.Init(config_dict_or_path=config):
            model = Regression(1024, depth)
        model.blocks[1:].requires_grad_(False)
        engine = deepspeed.initialize(model=model, config=config)[0]
        train(engine, regression_batches(1, 1024))
        engine.save_checkpoint(shared_folder / str(depth))
        engine.load_checkpoint(shared_folder / str(depth))
        engine.save_16bit_model(shared_folder / str(depth))
        zeros = {name: torch.zeros(()).expand(p.shape) for name, p in model.named_parameters()}
        engine.load_module_state_dict({"module": zeros})

    run(2)
    # The model has 320 MiB, and a rank's share would be 107.
    assert peak_growth(lambda: run(80)) < 100


def test_the_state_for_trainers_save_lies_in_a_file_and_loads_again():
    config = config_for(3, optimizer=SGD)
    del config["zero_optimization"]["reduce_bucket_size"]
    reference = seeded(lambda: Regression(512, 100))
    engine = drawbar.initialize(model=seeded(lambda: Regression(512, 100), 1), config=config)[0]
    engine.load_module_state_dict({"module": reference.state_dict()})
    states = []
    assert peak_growth(lambda: states.append(engine._zero3_consolidated_16bit_state_dict())) < 30  # of 100 MiB
    assert_close(states[0] or dict(reference.state_dict()), dict(reference.state_dict()))


def test_the_estimate_counts_what_each_stage_keeps(tmp_path):
    with torch.device("meta"):
        model = Regression(1000, 50)
    weights, small = 50 * 1000**2, 51 * 1000 + 1
    batch = {"x": torch.zeros(64, 1000), "y": torch.zeros(64, 1)}

    def estimate(config, model=model):
        config["zero_optimization"].pop("stage3_param_persistence_threshold", None)
        return drawbar.estimate_memory(model, config, ranks=2, batch=batch)

    assert estimate(config_for(0)).optimizer == 8 * (weights + small)
    assert estimate(config_for(2)).optimizer == 4 * (weights + small)
    assert estimate(config_for(2)).weights == 4 * (weights + small)
    assert estimate(config_for(3)).weights == 4 * (weights / 2 + small + 2 * 1000**2)
    assert estimate(config_for(3)).activations == pytest.approx(4 * 64 * 1000 * 51, rel=0.01)
    assert estimate(with_nvme(config_for(3), tmp_path)).disk == pytest.approx(16 * weights / 2, rel=0.01)
    frozen = copy.deepcopy(model).requires_grad_(False).bfloat16()
    frozen.head.float().requires_grad_()
    assert estimate(config_for(0), frozen).weights == pytest.approx(2 * weights, rel=0.01)
    assert estimate(config_for(0), frozen).optimizer == 8 * 1001

    # A rank has the state of its own expert, and a third of the gate's.
    moe = drawbar.MoE(10, nn.Linear(10, 10, bias=False), num_experts=3, ep_size=3)
    assert drawbar.estimate_memory(moe, config_for(2), ranks=3).optimizer == 8 * (100 + 30 / 3)


@pytest.mark.parametrize("stage", [0, 2, 3])
def test_an_optimizer_of_ones_own_has_its_masters_and_state_on_nvme(stage, shared_folder, monkeypatch):
    def adamax(parameters):
        return torch.optim.Adamax(parameters, lr=0.05)

    def started():
        model = seeded(Regression)
        return drawbar.initialize(model=model, optimizer=adamax, config=with_nvme(config_for(stage), shared_folder))[0]

    monkeypatch.setattr("drawbar._engine.swapped_optimizer.LEAST_SWAPPED_BYTES", 8)
    reference, engine, batches = seeded(Regression), started(), regression_batches()
    train_alone(reference, adamax(reference.parameters()), batches)
    train(engine, batches[:2])
    engine.save_checkpoint(shared_folder / "run")
    engine = started()
    engine.load_checkpoint(shared_folder / "run")
    train(engine, batches[2:])
    assert_same_weights(engine, reference)
    mappings = [line for line in Path("/proc/self/maps").read_text().splitlines() if str(shared_folder) in line]
    on_disk = {int(line.partition("-")[0], 16) for line in mappings}
    # The optimizer's `state` also shows copies of what the other ranks hold.
    moments = [engine._foreign.own_state_of(p)["exp_avg"] for p in engine._foreign.owned if p.numel() > 1]
    assert moments
    assert all(moment.data_ptr() in on_disk for moment in moments)


def test_nvme_without_a_path_is_refused_where_it_would_be_used():
    def started(stage, block):
        config = config_for(stage, optimizer=SGD)
        config["zero_optimization"][block] = {"device": "nvme", "nvme_path": None}
        return drawbar.initialize(model=Regression(), config=config)

    for stage, block in (2, "offload_optimizer"), (3, "offload_param"):
        with pytest.raises(drawbar.InputError, match=f'{block}" has the device "nvme" but no "nvme_path"'):
            started(stage, block)
    started(2, "offload_param")
