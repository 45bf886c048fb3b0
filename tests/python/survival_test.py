"""Whole jobs that are killed, stopped or lose a host, and lose nothing."""

import contextlib
import json
import os
import signal
import sys
import time
from pathlib import Path

import torch
from processes import HERE, launch, network_of, run, started
from programs import elastic
from support import BATCH, Regression, assert_close, seeded, sgd, train_alone
from torch.utils.data import DistributedSampler, default_collate

LAST_SAVE = [*launch(2), sys.executable, HERE / "programs/last_save.py"]


def test_a_hundred_kills_during_blocking_and_decoupled_saves(tmp_path):
    unfinished_saves, fewest_steps = map(
        int, run([sys.executable, HERE / "programs/kills.py", tmp_path, 100])[0].split()
    )
    assert unfinished_saves >= 10 and fewest_steps > 0


def descendants_of(process):
    children = [
        int(child)
        for task in Path(f"/proc/{process}/task").iterdir()
        for child in (task / "children").read_text().split()
    ]
    return [found for child in children for found in (child, *descendants_of(child))]


def test_sigterm_to_every_process_saves_although_loaders_have_workers_and_the_save_is_decoupled(tmp_path):
    with started([*LAST_SAVE, "workers", tmp_path]) as job:
        assert "running\n" in job.stdout
        processes = descendants_of(job.pid)
        assert len(processes) >= 6
        for process in processes:
            os.kill(process, signal.SIGTERM)
        _, err = job.communicate(timeout=60)
    assert job.returncode == 0 and (tmp_path / "latest").read_text() == "global_step1", err


def test_a_last_decoupled_save_that_fails_fails_the_job(tmp_path):
    with started([*LAST_SAVE, "lost", tmp_path]) as job:
        _, err = job.communicate(timeout=120)
    assert job.returncode == 1 and "the checkpoint of step 1 was not saved" in err, err


def unbroken_losses():
    sampler, batches = DistributedSampler(elastic.SAMPLES, 1, 0), []
    for epoch in range(3):
        sampler.set_epoch(epoch)
        batches += [
            default_collate([elastic.SAMPLES[n] for n in rows]) for rows in torch.tensor([*sampler]).split(BATCH)
        ]
    model = seeded(Regression)
    return train_alone(model, sgd(model.parameters()), batches[: elastic.STEPS])


def test_a_job_that_loses_one_of_three_hosts_ends_as_an_unbroken_one(tmp_path):
    (log := tmp_path / "log").touch()
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2:3", "--max-restarts=3"]
    torchrun += ["--rdzv-backend=c10d", "--rdzv-endpoint=10.0.0.1:29400"]

    def records():
        return [json.loads(line) for line in log.read_text().split("\n")[:-1]]

    with network_of(3) as hosts, contextlib.ExitStack() as stack:
        agents = []
        for number, host in enumerate(hosts, 1):
            (disk := tmp_path / host).mkdir()
            own = [f"--local-addr=10.0.0.{number}", f"--rdzv-conf=is_host={number == 1},last_call_timeout=8"]
            command = ["ip", "netns", "exec", host, *torchrun, *own, HERE / "programs/elastic.py", log]
            agents.append(
                stack.enter_context(
                    started(command, disk, GLOO_SOCKET_IFNAME="wire", TORCH_DISABLE_SHARE_RDZV_TCP_STORE="1")
                )
            )
            stack.callback(kill_all_on, host)
        deadline = time.monotonic() + 200
        while len(records()) < 3:
            assert agents[0].poll() is None and time.monotonic() < deadline, agents[0].stderr.read()
            time.sleep(0.05)
        kill_all_on(hosts[2])
        _, err = agents[0].communicate(timeout=300)
        assert [agent.wait(60) for agent in agents[:2]] == [0, 0], err
    assert (records()[0][:2], records()[-1][:2]) == ([1, 3], [elastic.STEPS, 2])
    assert min(step for step, ranks, _ in records() if ranks == 2) > 2
    expected = unbroken_losses()
    assert_close([loss for _, _, loss in records()], [expected[step - 1] for step, _, _ in records()], 1e-5)


def kill_all_on(host):
    """The namespace is this test's own. torchrun puts its ranks into sessions of their own."""
    for process in run(["ip", "netns", "pids", host])[0].split():
        with contextlib.suppress(ProcessLookupError):
            os.kill(int(process), signal.SIGKILL)
