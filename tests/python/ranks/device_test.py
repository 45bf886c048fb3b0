"""The engine's device, which is a GPU if there is one, gives the results of one PyTorch process on the CPU."""

import os
import warnings

import pytest
import torch
import torch.distributed as dist
from support import (
    Regression,
    assert_close,
    assert_same_weights,
    own_share,
    regression_batches,
    seeded,
    sgd,
    start,
    train,
    train_alone,
)

from drawbar._parallel import c10d

HAS_GPU = torch.cuda.is_available()
OFFLOAD = {"offload_optimizer": {"device": "cpu"}}
# gpu-check sets it to have two ranks on one GPU go through NCCL.
TRANSPORT = {"communication": {"type": name}} if (name := os.environ.get("DRAWBAR_TEST_TRANSPORT")) else {}


def zero(stage, **more):
    return {"zero_optimization": {"stage": stage, "stage3_param_persistence_threshold": 0, **more}, **TRANSPORT}


@pytest.mark.parametrize("stage", [0, 1, 2, 3])
@pytest.mark.parametrize("offload", [{}, OFFLOAD])
@pytest.mark.parametrize("make_optimizer", [sgd, lambda tensors: torch.optim.RMSprop(tensors, 0.01, eps=1e-3)])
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


@pytest.mark.skipif(not HAS_GPU, reason="it needs a GPU")
def test_the_c10d_plugins_groups_have_a_real_nccl_communicator():
    c10d._new_process_group(f"alone/{dist.get_rank()}", 0, 1, 60, True)
    values = torch.arange(5.0, device="cuda")
    c10d._latest_group._get_backend(values.device).allreduce([values]).wait()
    assert values.tolist() == [0, 1, 2, 3, 4]


@pytest.mark.skipif(not HAS_GPU, reason="it needs a GPU")
@pytest.mark.parametrize("stage", [0, 1, 2, 3])
def test_a_step_waits_for_the_gpu_once(stage):
    engine = start(Regression(), stage, bf16={"enabled": True}, **zero(stage))
    if dist.get_world_size() > torch.cuda.device_count() and not TRANSPORT:
        pytest.skip("ranks that share a GPU go through the CPU's memory")
    train(engine, regression_batches())
    with warnings.catch_warnings(record=True) as waits:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        engine.backward(engine(**own_share(regression_batches()[0])))
        engine.step()
        torch.cuda.set_sync_debug_mode("default")
    assert sum("called a synchronizing" in str(wait.message) for wait in waits) == 1
