"""The engine's device, which is a GPU if there is one, gives the results of one PyTorch process on the CPU."""

import gc
import math
import os

import pytest
import simulated
import torch
import torch.distributed as dist
from support import (
    BATCH,
    Regression,
    assert_close,
    assert_same_weights,
    check_against_one_process,
    own_share,
    regression_batches,
    seeded,
    start,
    train,
    train_alone,
    waits_in,
)
from torch import nn

import drawbar
from drawbar._parallel import c10d

HAS_GPU = torch.cuda.is_available()
OFFLOAD = {"offload_optimizer": {"device": "cpu"}}
WEIGHTS = {"offload_param": {"device": "cpu"}}
# gpu-check sets it to have two ranks on one GPU go through NCCL.
TRANSPORT = {"communication": {"type": name}} if (name := os.environ.get("DRAWBAR_TEST_TRANSPORT")) else {}


needs_gpu = pytest.mark.skipif(not HAS_GPU, reason="it needs a GPU")


def adamw(tensors):
    """With that eps, a wrong scale shows."""
    return torch.optim.AdamW(tensors, 0.01, eps=1e-3)


def zero(stage, **more):
    return {"zero_optimization": {"stage": stage, "stage3_param_persistence_threshold": 0, **more}, **TRANSPORT}


@pytest.mark.parametrize(
    ("stage", "offload"),
    [*((stage, offload) for stage in range(4) for offload in ({}, OFFLOAD)), (3, WEIGHTS), (3, OFFLOAD | WEIGHTS)],
)
@pytest.mark.parametrize("make_optimizer", [adamw, lambda tensors: torch.optim.RMSprop(tensors, 0.01, eps=1e-3)])
def test_training_a_write_and_a_resume(make_optimizer, offload, stage, shared_folder):
    batches = regression_batches()
    reference = seeded(Regression)
    optimizer = make_optimizer(reference.parameters())
    expected = train_alone(reference, optimizer, batches[:2])
    reference.head.weight.data.neg_()
    expected += train_alone(reference, optimizer, batches[2:])

    engine = start(seeded(Regression), stage, make_optimizer, **zero(stage, **offload))
    assert (engine.device.type == "cuda") == HAS_GPU
    losses = train(engine, batches[:1])
    engine.save_checkpoint(shared_folder)
    engine = start(Regression(), stage, make_optimizer, **zero(stage))
    engine.load_checkpoint(shared_folder)
    losses += train(engine, batches[1:2])
    engine.head.weight.data.neg_()
    assert_close(losses + train(engine, batches[2:]), expected)
    assert_same_weights(engine, reference)


@needs_gpu
def test_the_c10d_plugins_groups_have_an_nccl_communicator_on_this_ranks_gpu():
    name = c10d._connect_gpus([dist.get_rank()], 0, torch.cuda.current_device(), 60)
    values = torch.arange(5.0, device="cuda")
    c10d._native._resolve_process_group(name)._get_backend(values.device).allreduce([values]).wait()
    assert values.tolist() == [0, 1, 2, 3, 4]


@needs_gpu
@pytest.mark.parametrize("stage", [0, 1, 2, 3])
def test_a_step_waits_for_the_gpu_once(stage):
    engine = start(Regression(), stage, torch.optim.AdamW, bf16={"enabled": True}, **zero(stage))
    if dist.get_world_size() > torch.cuda.device_count() and not TRANSPORT:
        pytest.skip("ranks that share a GPU go through the CPU's memory")
    train(engine, regression_batches())
    assert waits_in(lambda: (engine.backward(engine(**own_share(regression_batches()[0]))), engine.step())) == 1


@pytest.mark.skipif(not simulated.IS_LOADED, reason="only there do the real kernels fail")
def test_kernels_that_fail_on_this_gpu_are_not_used(messages):
    check_against_one_process(Regression, regression_batches(), 2)
    check_against_one_process(Regression, regression_batches(), 2, adamw)
    if dist.get_rank() == 0:
        assert "the optimizer sgd cannot use this GPU (" in messages.text
        assert "the optimizer fused_adam" not in messages.text


@needs_gpu
@pytest.mark.parametrize(
    "write", [lambda p: p.neg_(), lambda p: p[:2].copy_(p[:2].flip(0)), lambda p: p[-1, -1:].mul_(1.01)]
)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_write_through_data_is_kept_within_gathered_parameters(write, dtype):
    model = seeded(lambda: Regression(width=64)).to(dtype)
    expected = model.blocks[1].weight.detach().clone()
    write(expected)
    engine = start(model, 3, adamw, **zero(3))
    weight = model.blocks[1].weight

    def edit():
        with drawbar.GatheredParameters(weight):
            write(weight.data)

    assert waits_in(edit) == 0 or engine._config.get("communication.type") == "shm"
    assert engine._native.master_weight("blocks.1.weight").cpu().equal(expected.float())
    # One rank's write alone is found by its checksum.
    if dist.get_world_size() > 1:
        with drawbar.GatheredParameters(weight):
            if dist.get_rank() == 0:
                write(weight.data)
        with pytest.raises(drawbar.Error, match=r"blocks\.1\.weight"):
            engine.full_state_dict()


@needs_gpu
@pytest.mark.parametrize(
    ("offload", "of_weights", "of_state"), [({}, 1, 1), (OFFLOAD, 1, 0), (WEIGHTS, 0, 1), (OFFLOAD | WEIGHTS, 0, 0)]
)
def test_each_kind_of_offload_moves_only_its_own(offload, of_weights, of_state):
    def make_engine():
        model = nn.Sequential(*(nn.Linear(512, 512, bias=False) for _ in range(8)))
        return start(model, 3, adamw, bf16={"enabled": True}, **zero(3, **offload))

    make_engine()  # it leaves the buffers that all copies to the host share
    gc.collect()
    before = torch.cuda.memory_allocated()
    engine = make_engine()
    # An element has 2 bytes of weight, and 14 of gradient, master and moments.
    own_elements = 8 * 512 * 512 / dist.get_world_size()
    assert (torch.cuda.memory_allocated() - before) / own_elements == pytest.approx(
        2 * of_weights + 14 * of_state, abs=0.6
    )
    del engine


@needs_gpu
def test_zero_init_builds_on_the_gpu():
    class Scaled(Regression):
        def __init__(self):
            super().__init__()
            self.scales, self.on_host = torch.arange(7) / 7, torch.ones(1, device="cpu")

        def features(self, x):
            return super().features(x * self.scales)

    with drawbar.zero.Init():
        model = Scaled()
    assert (model.scales.is_cuda, model.on_host.is_cuda, torch.ones(1).is_cuda) == (True, False, False)
    assert math.isfinite(train(start(model, 3, adamw, **zero(3)), regression_batches(1))[0])


@pytest.mark.parametrize("stage", [2, 3])
def test_ranks_on_different_paths_and_a_model_that_runs_twice(stage):
    class Branching(Regression):
        def forward(self, x, y):
            """The first samples skip a block, so only some ranks run it."""
            rows = [row[None] for row in x]
            for block in *self.blocks, *self.blocks:
                rows = [
                    row if block is self.blocks[1] and skips else block(row).tanh()
                    for row, skips in zip(rows, self.skipping(y), strict=True)
                ]
            return (self.head(torch.cat(rows)) - y).square().mean()

        def skipping(self, y):
            return (y.flatten() > 100).tolist()

    batches = [
        batch | {"y": batch["y"] + 200 * (torch.arange(BATCH) < BATCH // 2)[:, None]} for batch in regression_batches()
    ]
    reference = seeded(Branching)
    train_alone(reference, adamw(reference.parameters()), batches)
    engine = start(seeded(Branching), stage, adamw, **zero(stage, reduce_bucket_size=64))
    train(engine, batches)
    assert_same_weights(engine, reference)


@pytest.mark.skipif(not simulated.IS_LOADED, reason="only the simulated GPU counts")
def test_all_engines_share_one_nccl_communicator_and_have_two_gloo_meshes_each(monkeypatch):
    from simulated import nccl

    meshes, new_gloo = [], c10d._new_gloo
    monkeypatch.setattr(c10d, "_new_gloo", lambda *arguments: meshes.append(arguments) or new_gloo(*arguments))
    for stage in 2, 3:
        model = Regression()
        model.blocks[0].requires_grad_(False)
        train(start(model, stage, adamw, **zero(stage)), regression_batches(1))
    own = [one for one in nccl.communicators if one.is_ours and one.device and one.size > 1]
    assert [one.device.index for one in own] == [dist.get_rank()]
    assert len(meshes) == 2 * 2


@pytest.mark.skipif(not simulated.IS_LOADED, reason="a real NCCL may hang after this")
def test_ranks_that_mix_up_their_collectives_on_the_gpu_are_told():
    model = Regression()
    engine = start(model, 0, adamw)
    with drawbar.GatheredParameters(model.blocks[dist.get_rank()].weight, modifier_rank=0):
        pass
    with pytest.raises(drawbar.Error, match="have started different collectives on their GPUs"):
        train(engine, regression_batches(1))
