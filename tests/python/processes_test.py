"""Whole programs: how they start, stop, fail and resume."""

import contextlib
import json
import os
import signal
import sys

import pytest
from optimizers import FOREIGN
from processes import HERE, free_port, launch, network_of, run, started
from support import Regression, assert_close, regression_batches, seeded, sgd, start, train, train_alone

LOOP = [sys.executable, HERE / "programs/loop.py"]


def variables_of(rank, address, port, **more):
    return {"RANK": str(rank), "WORLD_SIZE": "2", "MASTER_ADDR": address, "MASTER_PORT": port, **more}


def check_losses(out):
    reference = seeded(Regression)
    assert_close(
        json.loads(out.splitlines()[-1]), train_alone(reference, sgd(reference.parameters()), regression_batches())
    )


def test_plain_python(tmp_path):
    check_losses(run([*LOOP, "plain", tmp_path])[0])


def test_torchrun(tmp_path):
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--master-addr=127.0.0.1",
        f"--master-port={free_port()}",
    ]
    out, err = run([*torchrun, "--nproc-per-node=2", LOOP[1], "plain", tmp_path])
    check_losses(out)
    assert "communication shm" in err


def test_the_programs_own_group_under_the_packages_launcher(tmp_path):
    check_losses(run([sys.executable, "-m", "drawbar", *launch(2)[1:], *LOOP, "own_group", tmp_path])[0])


def test_two_hosts_take_c10d_which_finds_the_interface_itself(tmp_path):
    with network_of(2) as hosts, contextlib.ExitStack() as stack:
        ranks = []
        for rank, host in enumerate(hosts):
            # On the first host itself, its name often means loopback.
            variables = variables_of(rank, "10.0.0.1" if rank else "127.0.0.1", "29500", GLOO_SOCKET_IFNAME="wire")
            ranks.append(
                stack.enter_context(
                    started(["ip", "netns", "exec", host, *LOOP, "no_interface", tmp_path], **variables)
                )
            )
        out, err = ranks[0].communicate(timeout=300)
        assert [rank.wait(60) for rank in ranks] == [0, 0], err
    check_losses(out)
    assert "communication c10d" in err


def test_two_hosts_of_two_ranks_send_each_other_little_more_than_the_least():
    """The least is half of the gradients and half of the weights, so the size of the model."""
    with network_of(2) as hosts, contextlib.ExitStack() as stack:
        ranks = []
        for rank in range(4):
            variables = variables_of(rank, "10.0.0.1", "29500", GLOO_SOCKET_IFNAME="wire", WORLD_SIZE="4")
            command = ["ip", "netns", "exec", hosts[rank // 2], sys.executable, HERE / "programs/hosts.py"]
            ranks.append(stack.enter_context(started(command, **variables)))
        out, err = ranks[0].communicate(timeout=300)
        assert [rank.wait(60) for rank in ranks] == [0] * 4, err
    *least, without_hybrid = json.loads(out)
    assert least == pytest.approx([1.05] * 4, abs=0.05)
    assert without_hybrid > 2


def test_a_loss_of_its_own_is_still_reduced_during_backward_once_a_layer_is_unfrozen():
    assert "read alone" in run([*launch(2), sys.executable, HERE / "programs/unfrozen.py"])[0]


def test_c10d_passes_its_conformance_checks():
    out, _ = run([sys.executable, "-m", "drawbar", "conform", "c10d"])
    assert "11 passed, 0 failed" in out


def test_foreign_optimizers_resume_on_other_ranks(tmp_path):
    for ranks, stage, last_step in (3, 3, 3), (2, 1, 6), (1, 0, 9):
        run([*launch(ranks), sys.executable, HERE / "programs/resume.py", tmp_path, stage, last_step])


@pytest.mark.parametrize("mode", ["fail", "fail_c10d"])
def test_an_exception_ends_the_other_rank_without_any_launcher(mode, tmp_path):
    port = free_port()
    with (
        started([*LOOP, mode, tmp_path], **variables_of(0, "127.0.0.1", port)) as first,
        started([*LOOP, mode, tmp_path], **variables_of(1, "127.0.0.1", port)) as second,
    ):
        assert "ZeroDivisionError: the cause" in second.communicate(timeout=300)[1]
        assert "drawbar.PeerError" in first.communicate(timeout=30)[1]
        assert (first.returncode, second.returncode) == (1, 1)


@pytest.mark.parametrize("mode", ["endless", "stop"])
def test_ctrl_c(mode, tmp_path):
    with started([*launch(2), *LOOP, mode, tmp_path]) as job:
        assert "running\n" in job.stdout
        os.killpg(job.pid, signal.SIGINT)
        _, err = job.communicate(timeout=60)
    assert (job.returncode == 0) == any(tmp_path.iterdir()) == (mode == "stop"), err


def test_another_torch_is_one_line_with_the_fix():
    with started([sys.executable, "-c", "import torch; torch.__version__ = '2.9.0'; import drawbar"]) as process:
        last_line = process.communicate()[1].splitlines()[-1]
    assert process.returncode == 1
    assert last_line.startswith("ImportError: Drawbar is built for torch 2.") and "pip install" in last_line


def test_a_checkpoint_of_the_first_format_resumes():
    """Two ranks saved it at stage 3, after 3 steps."""
    make, batches, reference = FOREIGN["RMSprop"][0], regression_batches(6), seeded(Regression)
    expected = train_alone(reference, make(reference.parameters()), batches)
    engine = start(seeded(Regression, 9), 0, make)
    assert engine.load_checkpoint(HERE.parent / "fixtures/python-1")[1] == {"epoch": 7}
    assert_close(train(engine, batches[3:]), expected[3:])
