"""The prefix `drawbar as-deepspeed`, and the launcher that it brings."""

import json
import os
import random
import sys

import pytest
import torch
from processes import HERE, PACKAGE, free_port, run, started
from support import Regression, assert_close, regression_batches, seeded, sgd, train_alone

from drawbar import InputError
from drawbar._deepspeed.hostfile import read_hostfile, select

PREFIX = ["env", f"DRAWBAR_PYTHON={sys.executable}", PACKAGE / "bin/drawbar", "as-deepspeed"]
REPORT = HERE / "programs/report.py"
AWKWARD = ["$HOME", "${local_rank}", "a b", "[1,2]", "--help", ""]


def reports(out):
    return sorted(map(json.loads, out.splitlines()), key=lambda report: report["RANK"])


def test_only_the_prefix_puts_the_stand_in_before_a_real_deepspeed(tmp_path):
    (tmp_path / "deepspeed").mkdir()
    (tmp_path / "deepspeed/__init__.py").write_text("__version__ = 'real'")
    (tmp_path / "sitecustomize.py").write_text("print('own')")
    program = f"import sys; sys.path.insert(0, {str(tmp_path)!r}); import deepspeed; print(deepspeed.__version__)"
    assert run([sys.executable, "-c", f"import drawbar; {program}"])[0] == "real\n"
    program += "; import importlib.metadata as m; print(m.version('deepspeed'))"
    out = run(["env", f"PYTHONPATH={tmp_path}", *PREFIX, sys.executable, "-c", program])[0]
    assert out.split() == ["own", "0.19.6", "0.19.6"]


def test_the_launcher_on_one_host():
    port = free_port()
    flags = ["--include=localhost:0,2", "--master_port", port, "--bind_cores_to_rank"]
    found = reports(run([*PREFIX, "deepspeed", *flags, REPORT, *AWKWARD])[0])
    assert [report["arguments"] for report in found] == [[f"--local_rank={rank}", *AWKWARD] for rank in (0, 1)]
    assert {(report["LOCAL_SIZE"], report["MASTER_PORT"]) for report in found} == {("2", port)}
    assert found[0]["cores"] == max(1, len(os.sched_getaffinity(0)) // 2)


def test_the_launcher_on_two_hosts(tmp_path):
    (tmp_path / "hosts").write_bytes(
        b"\xef\xbb\xbf# ours\r\nfirst slots=2 max_slots=8\r\n\r\nsecond slots=1  # small\r\n"
    )
    launcher = [*PREFIX, "deepspeed", "-H", tmp_path / "hosts", "--master_addr=127.0.0.1", "--master_port", free_port()]
    with started([*launcher, REPORT]) as refused:
        assert "torchrun --nnodes 2 --nproc-per-node 2" in refused.communicate(timeout=300)[1]
        assert refused.returncode == 2
    words = ["--no_ssh", "--no_local_rank", REPORT, *AWKWARD]
    with started([*launcher, "--node_rank=1", *words]) as second:
        found = reports(run([*launcher, "--node_rank=0", *words])[0] + second.communicate(timeout=300)[0])
    places = [[report[name] for name in ("RANK", "LOCAL_RANK", "CROSS_RANK", "WORLD_SIZE")] for report in found]
    assert places == [list("0003"), list("1103"), list("2013")]
    assert all(report["arguments"] == AWKWARD for report in found)


def test_a_trainer_resumes_on_other_ranks_under_another_launcher(tmp_path):
    program = [HERE / "programs/trainer.py", tmp_path]
    err = run([*PREFIX, "deepspeed", "--num_gpus", "3", *program, "2"])[1]
    assert err.count("in place of DeepSpeed") == 1
    accelerate = [sys.executable, "-m", "accelerate.commands.launch", "--use_deepspeed", "--num_processes=2"]
    out = run([*PREFIX, *accelerate, "--main_process_ip=127.0.0.1", "--main_process_port", free_port(), *program, "4"])[
        0
    ]
    reference = seeded(Regression)
    assert_close(
        json.loads(out.splitlines()[-1]), train_alone(reference, sgd(reference.parameters()), regression_batches())
    )

    folder = tmp_path / "checkpoint-4"
    run([sys.executable, folder / "zero_to_fp32.py", folder, tmp_path / "plain"])
    assert_close(torch.load(tmp_path / "plain/pytorch_model.bin"), dict(reference.state_dict()))


def test_hosts_are_chosen_by_slot():
    hosts = {"a": [0, 1], "b": [0, 1, 2]}
    assert select(hosts, "b:2,0@a", "") == {"a": [0, 1], "b": [0, 2]}
    assert select(hosts, "", "a@b:1") == {"b": [0, 2]}
    with pytest.raises(InputError, match="a has no slot 2"):
        select(hosts, "a:2", "")


def test_fuzzed_hostfiles_are_read_or_refused(tmp_path):
    draw = random.Random(0)
    pieces = [
        b"a",
        b"b slots=2\n",
        b" slots=",
        b"3",
        b"0",
        b"999",
        b"\n",
        b"\r\n",
        b"#",
        b"\xff",
        b"\0",
        b":",
        b"@",
        b",",
    ]
    accepted = 0
    for _ in range(3000):
        (tmp_path / "hosts").write_bytes(b"".join(draw.choices(pieces, k=draw.randrange(6))))
        limit = b"".join(draw.choices([b"b", b":", b"1", b",", b"@", b"7"], k=draw.randrange(4))).decode()
        try:
            hosts = select(read_hostfile(tmp_path / "hosts"), *draw.sample([limit, ""], 2))
        except InputError:
            continue
        accepted += 1
        assert all(slots and slots == sorted(set(slots)) and slots[-1] < 256 for slots in hosts.values())
    assert accepted > 20


def test_verify_ends_a_job_at_its_verdict_and_before_its_save(tmp_path):
    verify = [*PREFIX[:-1], "verify", f"--json={tmp_path}/verdict.json"]
    job = ["deepspeed", "--num_gpus=2", f"--master_port={free_port()}", HERE / "programs/trainer.py", tmp_path / "out"]
    assert run([*verify, "--steps=2", *job, 3])[0].count("PASSED: over 2 steps on 2 ranks") == 1
    assert json.loads((tmp_path / "verdict.json").read_text())["holds"] and not any((tmp_path / "out").iterdir())
    with started([*verify, "true"]) as idle:
        assert "without an update" in idle.communicate(timeout=100)[0] and idle.returncode == 1
