"""A save is one act of all ranks, its folder is whole by itself, and it works without a shared folder or a pause."""

import argparse
import collections
import contextlib
import dataclasses
import datetime
import enum
import os
import resource
import shutil
import signal
import sys
from pathlib import Path

import numpy
import pytest
import torch
import torch.distributed as dist
from support import (
    STAGES,
    Regression,
    assert_same_weights,
    on_first_rank,
    regression_batches,
    seeded,
    sgd,
    start,
    train,
    train_alone,
)
from torch import nn

import drawbar

BATCHES = regression_batches(6)
DECOUPLED = {"checkpoint": {"writer": {"decoupled": True, "type": "python"}}}
NODE_LOCAL = {"checkpoint": {"use_node_local_storage": True}}


def partly_frozen(seed=0):
    model = seeded(Regression, seed)
    model.blocks[0].requires_grad_(False)
    return model


def check_resume(folder, stage, steps, **more):
    """A load gives that step, from which the run ends as an unbroken one does."""
    engine, reference = start(partly_frozen(9), stage, **more), partly_frozen()
    engine.load_checkpoint(folder)
    assert engine.global_steps == steps
    train(engine, BATCHES[steps:])
    train_alone(reference, sgd(reference.parameters()), BATCHES)
    assert_same_weights(engine, reference)


def after_steps(steps, stage=3, **more):
    engine = start(partly_frozen(), stage, **more)
    train(engine, BATCHES[:steps])
    return engine


def is_last_rank():
    return dist.get_rank() == dist.get_world_size() - 1


@contextlib.contextmanager
def full_disk(is_full):
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (100 if is_full else limits[0], limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


def test_each_folder_has_the_frozen_weights_and_they_take_their_room_once(shared_folder):
    engine = after_steps(1)
    folders = [engine.save_checkpoint(shared_folder / "a"), engine.save_checkpoint(shared_folder / "b", "best")]
    engine = start(partly_frozen(9), 3)
    engine.load_checkpoint(shared_folder / "a")
    folders.append(engine.save_checkpoint(shared_folder / "c"))
    inodes = [{file.stat().st_ino for file in Path(folder).glob("frozen-*")} for folder in folders]
    assert inodes[0] and inodes[0] == inodes[1] == inodes[2]
    on_first_rank(lambda: shutil.copytree(folders[1], shared_folder / "x/y/z/copy"))
    check_resume(shared_folder / "x/y/z/copy", 0, 1)


def test_a_failure_on_one_rank_is_the_same_error_on_all_and_the_run_goes_on(shared_folder):
    engine, messages = after_steps(2), []
    engine.save_checkpoint(shared_folder)
    train(engine, BATCHES[2:3])

    def fails(save, is_full=False):
        with pytest.raises(drawbar.Error) as failure, full_disk(is_full):
            save()
        messages.append(str(failure.value))

    fails(lambda: engine.save_checkpoint(shared_folder, client_state={"f": (lambda: 0) if is_last_rank() else 0}))
    fails(lambda: engine.save_checkpoint(shared_folder), is_last_rank())
    fails(lambda: engine.save_16bit_model(shared_folder), dist.get_rank() == 0)
    fails(lambda: engine.save_16bit_model(shared_folder / "latest"))
    dist.all_gather_object(of_ranks := [None] * dist.get_world_size(), messages)
    assert all(own == messages for own in of_ranks) and "pickle" in messages[0] and "too large" in messages[2]
    check_resume(shared_folder, 2, 2)
    engine.save_checkpoint(shared_folder)
    check_resume(shared_folder, 2, 3)


def test_a_step_that_was_interrupted_before_its_scheduler_is_not_saved(shared_folder):
    def rate(step):
        if step == 2 and is_last_rank():
            raise KeyboardInterrupt
        return 1.0

    model = seeded(Regression)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer := sgd(model.parameters()), rate)
    engine = drawbar.initialize(
        model=model, optimizer=optimizer, lr_scheduler=schedule, config={"train_batch_size": 6}
    )[0]
    for batch in BATCHES[:2]:
        engine.save_checkpoint(shared_folder, "last")
        engine.backward(engine(**batch))
        with contextlib.suppress(KeyboardInterrupt):
            engine.step()
    with pytest.raises(drawbar.Error, match="interrupted"):
        engine.save_checkpoint(shared_folder, "last")
    engine.load_checkpoint(shared_folder)
    assert engine.global_steps == 1
    engine.save_checkpoint(shared_folder, "last")


@pytest.mark.parametrize(("accumulation", "drawn", "trained"), [(1, 3, 2), (2, 3, 2), (2, 4, 3), (2, 4, 4)])
def test_batches_of_a_step_that_has_not_ended_come_again(accumulation, drawn, trained, shared_folder):
    def started():
        engine = start(nn.Linear(1, 1), 2, gradient_accumulation_steps=accumulation)
        return engine, iter(engine.deepspeed_io(torch.arange(60.0)[:, None]))

    engine, loader = started()
    batches = [batch for _, batch in zip(range(8), loader, strict=False)]
    engine, loader = started()
    for number, batch in zip(range(drawn), loader, strict=False):
        if number < trained:
            engine.backward(engine(batch).mean())
            engine.step()
    engine.save_checkpoint(shared_folder)
    engine, loader = started()
    engine.load_checkpoint(shared_folder)
    assert next(loader).equal(batches[trained - trained % accumulation])


def test_ctrl_c_during_an_all_gather_leaves_the_engine_able_to_save(shared_folder):
    def interrupt(frame, event, _):
        """A signal that came during the call is raised at the next bytecode."""
        frame.f_trace_opcodes = True
        if event == "opcode" and frame.f_code.co_name == "_enter" and engine._native.has_values(first_weight):
            raise KeyboardInterrupt
        return interrupt

    engine = after_steps(1)
    first_weight = engine.module.blocks[0].weight
    with pytest.raises(KeyboardInterrupt):
        sys.settrace(interrupt)
        try:
            engine(**BATCHES[1])
        finally:
            sys.settrace(None)
    engine.save_checkpoint(shared_folder)
    check_resume(shared_folder, 0, 1)


def test_numpys_values_never_keep_a_checkpoint_from_loading(shared_folder):
    engine = after_steps(1)
    values = {"none": numpy.array([]), "day": numpy.array(["2000-01-02"], "M8[D]"), "text": numpy.array([b"a"])}
    engine.save_checkpoint(shared_folder, client_state=values | {"bytes": b""})
    numpy.testing.assert_equal(engine.load_checkpoint(shared_folder)[1], values | {"bytes": b""})
    engine.save_checkpoint(shared_folder, client_state={"objects": numpy.array([None]), "epoch": 3})
    assert engine.load_checkpoint(shared_folder)[1]["epoch"] == 3


class Stage(enum.Enum):
    WARM = 1


@dataclasses.dataclass
class Progress:
    epoch: int
    stage: Stage


class Settings(dict):
    pass


def test_no_object_in_the_client_state_keeps_a_checkpoint_from_loading(shared_folder, messages):
    plain = {"args": argparse.Namespace(out=Path("run")), "when": datetime.date(2000, 1, 2), "seen": range(3)}
    own = {"progress": Progress(4, Stage.WARM), "settings": Settings(a=1), "losses": collections.deque([0.5])}
    engine = after_steps(1)
    engine.save_checkpoint(shared_folder, client_state=plain | own)
    state = engine.load_checkpoint(shared_folder)[1]
    assert {key: state[key] for key in plain} == plain
    assert (state["progress"].epoch, state["settings"], state["losses"]) == (4, {"a": 1}, [0.5])
    with pytest.raises(drawbar.InputError, match="add_safe_globals"):
        _ = state["progress"].stage == Stage.WARM
    assert dist.get_rank() > 0 or "have only their attributes" in messages.text
    # A program that passes its state on to the next save loses nothing.
    engine.save_checkpoint(shared_folder, client_state={"progress": state["progress"]})
    with torch.serialization.safe_globals([Progress, Stage]):
        assert engine.load_checkpoint(shared_folder)[1] == {"progress": own["progress"]}


@pytest.fixture
def on_own_host(shared_folder, monkeypatch):
    """The last rank sees another folder than the others under each relative name."""
    (host := shared_folder / f"host-{int(is_last_rank())}").mkdir(exist_ok=True)
    monkeypatch.chdir(host)
    if dist.get_world_size() == 1:
        pytest.skip("one rank is on one host")


@pytest.mark.usefixtures("on_own_host")
@pytest.mark.parametrize("stage", STAGES)
def test_hosts_without_a_shared_folder_each_get_a_whole_checkpoint(stage, shared_folder):
    engine = after_steps(1, stage, **NODE_LOCAL)
    first = {file.stat().st_ino for file in Path(engine.save_checkpoint("run", keep=1)).glob("frozen-*")}
    train(engine, BATCHES[1:2])
    engine.save_checkpoint("run", keep=1)
    assert sorted(os.listdir("run")) == ["global_step2", "latest", "zero_to_fp32.py"]
    assert {file.stat().st_ino for file in Path("run/global_step2").glob("frozen-*")} == first
    for host in "host-0", "host-1":
        check_resume(shared_folder / host / "run", 2, 2)
    # Rank 0 is now on a new host, which has nothing.
    on_first_rank(lambda: shutil.rmtree("run"))
    with pytest.raises(drawbar.InputError, match="use_node_local_storage"):
        check_resume("run", stage, 2)
    check_resume("run", stage, 2, **NODE_LOCAL)


@pytest.mark.usefixtures("on_own_host")
def test_without_the_key_such_hosts_are_told_of_it():
    with pytest.raises(drawbar.InputError, match="use_node_local_storage"):
        after_steps(1).save_checkpoint("run")
    dist.barrier()
    assert not list(Path().glob("run/*"))


@pytest.mark.usefixtures("on_own_host")
def test_hosts_with_different_checkpoints_are_never_mixed(shared_folder):
    engine = after_steps(1)
    for host in "host-1", "host-0":
        engine.save_checkpoint(shared_folder / host / "run", "last")
        train(engine, BATCHES[1:2])
        after_steps(1).save_checkpoint(shared_folder / host / "other")
    with pytest.raises(drawbar.InputError, match="use_node_local_storage"):
        check_resume("run", 2, 2)
    check_resume("run", 2, 2, **NODE_LOCAL)
    with pytest.raises(drawbar.InputError, match="different runs"):
        check_resume("other", 2, 1, **NODE_LOCAL)


@contextlib.contextmanager
def held_back(draft):
    """Within this, the last rank's file of a decoupled save cannot be written, since it is a pipe that nobody reads."""
    pipe = draft / f"rank-{dist.get_world_size() - 1}.safetensors.part"
    on_first_rank(lambda: (draft.mkdir(parents=True), os.mkfifo(pipe)))
    try:
        yield
    finally:
        # The write then fails, since a pipe cannot be synced.
        on_first_rank(pipe.read_bytes)


@pytest.mark.parametrize("stage", STAGES)
def test_a_decoupled_save_has_the_state_of_its_step(stage, shared_folder):
    engine = after_steps(2, stage, **DECOUPLED)
    # The ballast is written first, so the weights change before their turn comes.
    folder = engine.save_checkpoint(shared_folder, client_state={"ballast": torch.zeros(1 << 24)})
    train(engine, BATCHES[2:])
    engine.wait_for_checkpoint()
    assert {file.suffix for file in Path(folder).iterdir()} == {".json", ".safetensors"}
    check_resume(shared_folder, 3, 2)


def test_another_engine_of_the_process_waits_for_a_decoupled_save(shared_folder):
    engine, other = after_steps(2, **DECOUPLED), start(partly_frozen(9), 2)
    engine.save_checkpoint(shared_folder, client_state={"ballast": torch.zeros(1 << 23)})
    other.load_checkpoint(shared_folder)
    assert other.global_steps == 2


def test_training_goes_on_during_a_decoupled_save_and_its_failure_comes_with_the_next_call(shared_folder):
    engine = after_steps(1, **DECOUPLED)
    engine.save_checkpoint(shared_folder, keep=1)
    train(engine, BATCHES[1:2])
    engine.wait_for_checkpoint()
    with held_back(shared_folder / "global_step2.part"):
        engine.save_checkpoint(shared_folder, keep=1)
        train(engine, BATCHES[2:3])
        assert (shared_folder / "latest").read_text() == "global_step1"
    with pytest.raises(drawbar.Error, match=r"step 2 was not saved: .*safetensors: cannot write it"):
        engine.save_checkpoint(shared_folder, keep=1)
    check_resume(shared_folder, 0, 1)
    engine.save_checkpoint(shared_folder, keep=1)
    engine.wait_for_checkpoint()
    assert [folder.name for folder in shared_folder.glob("global_step*")] == ["global_step3"]


@pytest.mark.parametrize("new", ["old", "new"])
def test_the_older_checkpoint_outlasts_its_deletion_until_a_decoupled_save_is_whole(new, shared_folder):
    engine = after_steps(1, **DECOUPLED)
    older = engine.save_checkpoint(shared_folder / "old")
    train(engine, BATCHES[1:2])
    engine.wait_for_checkpoint()
    with held_back(shared_folder / new / "global_step2.part"):
        engine.save_checkpoint(shared_folder / new)
        on_first_rank(lambda: shutil.rmtree(older))
        # A kill would leave the folder as it is now.
        skipped = shutil.ignore_patterns("*.safetensors.part", "*.note*")
        on_first_rank(lambda: shutil.copytree(shared_folder / new, shared_folder / "killed", ignore=skipped))
    check_resume(shared_folder / "killed", 0, 1)
    with pytest.raises(drawbar.Error, match="was not saved"):
        engine.wait_for_checkpoint()
    check_resume(shared_folder / new, 0, 1)
    if new == "new":
        on_first_rank((shared_folder / "new/trainer_state.json").touch)
        with pytest.raises(drawbar.InputError, match="the other files there may be of that step"):
            check_resume(shared_folder / new, 0, 1)
