"""How a job on simulated GPUs finds its device, and makes and ends its NCCL communicators."""

import json
import os
import sys

import pytest
import torch
from processes import HERE, PACKAGE, launch, started
from support import Regression, start

import drawbar
from drawbar._deepspeed import accelerator, launcher
from drawbar._parallel import distributed

LIBRARIES = PACKAGE.parents[1] / "simulated_gpu"
VARIABLES = {
    "LD_PRELOAD": f"{LIBRARIES}/libsimulated_cuda.so {LIBRARIES}/simulated_libtorch.so",
    "PYTHONPATH": os.pathsep.join(map(str, [PACKAGE.parent, HERE, LIBRARIES])),
}


@pytest.mark.skipif(not (LIBRARIES / "simulated_backend.so").exists(), reason="the simulated GPU needs CUDA's headers")
@pytest.mark.parametrize(
    ("mode", "gpus", "timeout", "ending"),
    [
        ("own_group", [0, 1], 77, "shutdown"),
        ("own_device", [1, 0], 600, "shutdown"),
        ("same_device", [1, 1], None, None),
        ("fail", [0, 1], 600, "abort"),
    ],
)
def test_one_communicator_is_bound_to_the_ranks_gpu_and_ends_with_the_job(mode, gpus, timeout, ending):
    with started([*launch(2), sys.executable, HERE / "programs/on_gpus.py", mode], **VARIABLES) as job:
        out, err = job.communicate(timeout=120)
    reports = [json.loads(line) for line in out.splitlines()]
    # The launcher ends the other rank as soon as one has failed.
    assert len(reports) >= 1 if mode == "fail" else (job.returncode, len(reports)) == (0, 2), err
    for rank, *report in reports:
        # Ranks that share a GPU go without NCCL.
        assert report == [gpus[rank], *(["nccl", [[gpus[rank], timeout, ending]]] if ending else ["gloo", []])]


@pytest.mark.parametrize(
    ("words", "visible", "expected"),
    [
        ("--num_gpus 2", None, "0,1"),
        ("--num_gpus 2", "3,1,0,2", "3,1"),
        ("--num_gpus 1", "GPU-a,GPU-b,GPU-c,GPU-d", "GPU-a"),
        ("--include localhost:1,3", None, "1,3"),
    ],
)
def test_the_launcher_shows_the_ranks_only_the_jobs_gpus(words, visible, expected, monkeypatch):
    monkeypatch.setattr(launcher, "get_accelerator", lambda: accelerator.Cuda("cuda"))
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 4)
    monkeypatch.setenv("DRAWBAR_RANK_COMMAND", "")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", visible or "")
    launcher.command_for(launcher.make_parser().parse_args([*words.split(), "train.py"]))
    assert json.loads(os.environ["DRAWBAR_RANK_COMMAND"])["environment"]["CUDA_VISIBLE_DEVICES"] == expected


def test_a_gpu_that_cannot_be_used_is_an_error(monkeypatch):
    def fail():
        raise RuntimeError("the driver is too old")

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "init", fail)
    monkeypatch.setattr(distributed, "_adopted_group", type(None))
    with pytest.raises(drawbar.InputError, match=r"cannot use the GPUs: the driver is too old; .* DS_ACCELERATOR=cpu"):
        start(Regression(), 0)


def test_another_kind_of_gpu_is_an_error_unless_the_cpu_is_asked_for(monkeypatch):
    monkeypatch.setattr(torch.accelerator, "is_available", lambda: True)
    monkeypatch.setattr(torch.accelerator, "current_accelerator", lambda **_: torch.device("xpu"))
    with pytest.raises(drawbar.InputError, match='a device of type "xpu"'):
        start(Regression(), 0)
    assert start(Regression(), 0, device="cpu").device.type == "cpu"
