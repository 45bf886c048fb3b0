"""What the C++ engine has, from Python: layers, data, checkpoints, monitors and errors."""

import argparse
import copy
import fractions
import gc
import re
import time
import types
from pathlib import Path

import numpy
import pytest
import torch
import torch.distributed as dist
from optimizers import FOREIGN
from support import (
    BATCH,
    STAGES,
    Regression,
    assert_close,
    assert_same_weights,
    check_against_one_process,
    config_for,
    mean_over_ranks,
    regression_batches,
    seeded,
    sgd,
    start,
    train,
    train_alone,
)
from torch import nn

import drawbar
from drawbar._parallel import c10d


class Mixture(Regression):
    def __init__(self, ep_size=1):
        super().__init__()
        expert = nn.Sequential(nn.Linear(7, 5), nn.Tanh(), nn.Linear(5, 7))
        self.moe = drawbar.MoE(7, expert, num_experts=3, ep_size=ep_size, drop_tokens=False)

    def features(self, x):
        return super().features(self.moe(x)[0])


class PlainMixture(Regression):
    def __init__(self, mixture):
        super().__init__()
        self.moe = nn.ModuleDict({"gate": nn.Linear(7, 3, bias=False), "experts": copy.deepcopy(mixture.moe.experts)})
        self.load_state_dict(mixture.state_dict())

    def features(self, x):
        share, choice = self.moe.gate(x).softmax(1).max(1)
        outputs = torch.stack([expert(x) for expert in self.moe.experts.children()])
        return super().features(outputs[choice, torch.arange(len(x))] * share[:, None])


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("make_optimizer", [sgd, FOREIGN["RMSprop"][0]])
def test_experts_spread_over_the_ranks(make_optimizer, stage):
    reference = PlainMixture(seeded(Mixture))
    expected = train_alone(reference, make_optimizer(reference.parameters()), regression_batches())
    engine = start(seeded(lambda: Mixture(dist.get_world_size())), stage, make_optimizer)
    assert len(list(engine.moe.experts.children())) == 3 // dist.get_world_size()
    assert_close(train(engine, regression_batches()), expected)
    assert_same_weights(engine, reference)


def all_model_parallel():
    return types.SimpleNamespace(get_model_parallel_group=lambda: dist.group.WORLD)


class Bags(nn.Module):
    def __init__(self, bag):
        super().__init__()
        self.bag, self.head = bag, seeded(lambda: nn.Linear(8, 1))

    def forward(self, rows):
        return (self.head(self.bag(rows)) - 1).square().mean()


def bag_batches():
    return [{"rows": rows} for rows in seeded(lambda: torch.randint(20, (4, BATCH, 3)), 1)]


@pytest.mark.parametrize("stage", [0, 2])
def test_an_embedding_bag_cut_by_columns(stage):
    mpu, reference = all_model_parallel(), Bags(seeded(lambda: nn.EmbeddingBag(20, 8)))
    model = Bags(drawbar.EmbeddingBag1D(20, 8, _weight=reference.bag.weight, mpu=mpu))
    engine, *_ = drawbar.initialize(model=model, optimizer=sgd, config=config_for(stage), mpu=mpu)
    optimizer = sgd(reference.parameters())
    for batch in bag_batches():
        loss = engine(**batch)
        engine.backward(loss)
        engine.step()
        assert_close([loss.item()], train_alone(reference, optimizer, [batch]))
    assert_same_weights(engine, reference)


def test_a_parameter_marked_as_megatron_does_keeps_each_ranks_values():
    mpu, model = all_model_parallel(), nn.Linear(2, 1, bias=False)
    nn.init.constant_(model.weight, dist.get_rank())
    vars(model.weight).update(tensor_model_parallel=True, partition_dim=1)
    drawbar.initialize(model=model, optimizer=sgd, config=config_for(1), mpu=mpu)[0].destroy()
    assert model.weight.eq(dist.get_rank()).all()


@pytest.mark.parametrize("stage", STAGES)
def test_sparse_gradients(stage):
    def table_only(parameters):
        return torch.optim.SparseAdam(list(parameters)[:1], lr=0.05)

    check_against_one_process(lambda: Bags(nn.EmbeddingBag(20, 8, sparse=True)), bag_batches(), stage, table_only)


def everyones(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


@pytest.mark.parametrize("workers", [0, 2])
def test_the_loader_deals_each_sample_once_and_resumes_in_its_place(workers, shared_folder):
    def first_steps(engine, count):
        loader = engine.deepspeed_io(range(5 * BATCH), num_local_io_workers=workers)
        assert len(loader) == 5
        seen = []
        for _, samples in zip(range(count), loader, strict=False):
            train(engine, regression_batches(1))
            seen += [sample for share in everyones(samples.tolist()) for sample in share]
        return seen

    whole = first_steps(start(Regression(), 2), 9)
    assert sorted(whole) == list(range(5 * BATCH)) != whole
    stopped, resumed = start(Regression(), 2), start(Regression(), 3)
    before = first_steps(stopped, 2)
    stopped.save_checkpoint(shared_folder)
    resumed.load_checkpoint(shared_folder)
    assert before + first_steps(resumed, 9) == whole


def test_curricula_under_an_mpu():
    class Cutting(Regression):
        def forward(self, x, y, curriculum_seqlen):
            lengths.append(curriculum_seqlen)
            return super().forward(x, y)

    lengths, difficulties = [], []
    curriculum = {
        "enabled": True,
        "curriculum_type": "seqlen",
        "min_difficulty": 1,
        "max_difficulty": 99,
        "schedule_type": "custom",
    }
    samples = [{"x": torch.full((7,), float(i)), "y": torch.zeros(1)} for i in range(3 * BATCH)]
    config = config_for(1, curriculum_learning=curriculum)
    engine, _, loader, _ = drawbar.initialize(
        model=Cutting(), optimizer=sgd, training_data=samples, config=config, mpu=all_model_parallel()
    )
    engine.set_custom_curriculum_learning_schedule({"seqlen": lambda step: 8 * step})
    engine.set_data_post_process_func(lambda batch, now: difficulties.append(now["seqlen"]) or batch)
    for batch in loader:
        assert len(batch["x"]) == BATCH
        assert len(set(everyones(str(batch)))) == 1
        engine.backward(engine(**batch))
        engine.step()
    assert lengths == difficulties == [8, 16, 24]


def test_a_checkpoint_brings_back_client_state_scheduler_and_options(shared_folder):
    def made():
        schedule = lambda optimizer: torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=9)  # noqa: E731
        return drawbar.initialize(model=seeded(Regression), optimizer=sgd, lr_scheduler=schedule, config=config_for(3))[
            0
        ]

    engine, batches = made(), regression_batches(6)
    assert engine.load_checkpoint(shared_folder) == (None, None)
    train(engine, batches[:3])
    state = {"epoch": 2, "args": argparse.Namespace(a=1), "best": torch.tensor(0.5), "mean": numpy.float32(2)}
    folder = engine.save_checkpoint(shared_folder, "best", state)
    engine.optimizer.param_groups[0]["weight_decay"] = 0.0
    train(engine, batches[3:4])
    engine.save_checkpoint(shared_folder)

    # Into one that has stepped on, and into a new one.
    courses = []
    for one in engine, made():
        assert one.load_checkpoint(shared_folder, "best") == (folder, state)
        courses.append(train(one, batches[3:]))
    assert courses[0] == courses[1] == train(made(), batches)[3:]


def test_a_checkpoint_has_buffers_that_were_replaced_or_filled_later(shared_folder):
    def made():
        model = Regression()
        model.head.register_buffer("late", None)
        model.register_buffer("count", torch.tensor(0))
        return start(model, 2)

    saved, loaded = made(), made()
    saved.head.late, saved.module.count = torch.ones(2), torch.tensor(5)
    saved.save_checkpoint(shared_folder)
    loaded.load_checkpoint(shared_folder)
    assert (loaded.head.late.tolist(), loaded.count.item()) == ([1, 1], 5)


def test_a_checkpoint_that_does_not_fit_changes_nothing(shared_folder):
    saved = start(seeded(Regression, 4), 2, FOREIGN["RMSprop"][0])
    train(saved, regression_batches(1))
    saved.save_checkpoint(shared_folder, "plain")
    saved.optimizer.param_groups[0]["ratio"] = fractions.Fraction(1, 3)
    saved.save_checkpoint(shared_folder, "code")
    engine = start(seeded(Regression), 2, FOREIGN["Lars"][0])
    for tag, message in ("plain", "its optimizer is RMSprop, and this run's is Lars"), ("code", "fractions.Fraction"):
        with pytest.raises(drawbar.InputError, match=message):
            engine.load_checkpoint(shared_folder, tag)
    assert_same_weights(engine, seeded(Regression), 0)
    engine.load_checkpoint(shared_folder, "plain", load_module_only=True)
    assert_close(engine.head.weight, saved.head.weight, 0)


def test_monitors_and_the_log(shared_folder, messages):
    engine = start(
        Regression(),
        2,
        steps_per_print=2,
        csv_monitor={"enabled": True, "output_path": shared_folder, "job_name": "job"},
    )
    losses = train(engine, regression_batches(2))
    lines = messages.messages
    del engine
    if dist.get_rank() == 0:
        rows = next((shared_folder / "job").glob("*train_loss.csv")).read_text().splitlines()[1:]
        assert_close([float(row.split(",")[1]) for row in rows], losses)
        assert any(line.startswith("step 2: ") for line in lines)


def test_errors_are_python_exceptions():
    with pytest.raises(drawbar.InputError, match='did you mean "lr"'):
        drawbar.initialize(model=Regression(), config=config_for(0, optimizer={"type": "Adam", "params": {"lrr": 1}}))
    with pytest.raises(drawbar.InputError, match=r"missing\.json"):
        drawbar.initialize(model=Regression(), config="missing.json")

    def fail(_):
        raise ZeroDivisionError("from a hook")

    engine = start(Regression(), 0, steps_per_print=float("inf"))
    loss = engine(**regression_batches()[0])
    loss.register_hook(fail)
    with pytest.raises(ZeroDivisionError, match="from a hook"):
        engine.backward(loss)


@pytest.mark.parametrize("stage", [0, 3])
def test_a_deleted_engine_frees_its_memory(stage):
    def megabytes():
        status = Path("/proc/self/status").read_text()
        return sum(int(size) for size in re.findall(r"Rss(?:Anon|Shmem):\s*(\d+)", status)) / 1024

    gc.collect()
    model = Regression(1536, 4)
    before = megabytes()
    engine, optimizer, loader, _ = drawbar.initialize(
        model=model,
        optimizer=torch.optim.Adam,
        training_data=[0],
        config=config_for(stage) | {"zero_optimization": {"stage": stage}},
    )
    train(engine, regression_batches(1, 1536))
    during = megabytes()
    gc.disable()
    del engine
    if stage == 3:
        # A sharded model keeps its engine.
        del model
        gc.collect()
    after = megabytes()
    gc.enable()
    assert during > before + 40
    assert after < before + 15
    assert optimizer.param_groups and len(loader)


@pytest.mark.parametrize("stage", [0, 3])
def test_the_c10d_transport(stage):
    reference = seeded(Regression)
    expected = train_alone(reference, sgd(reference.parameters()), regression_batches())
    assert_close(
        train(start(seeded(Regression), stage, communication={"type": "c10d"}), regression_batches()), expected
    )
    assert mean_over_ranks(torch.tensor(1.0)) == 1


def test_no_rank_gets_its_c10d_group_while_another_is_still_connecting(monkeypatch):
    """If that rank then ended, Gloo would fail on the slow one."""
    connect, store = c10d._new_gloo, c10d._job.open_store()

    def connect_slowly(*arguments):
        backend = connect(*arguments)
        time.sleep(0.5 if dist.get_rank() == 0 else 0)
        store.add("connected", 1)
        return backend

    monkeypatch.setattr(c10d, "_new_gloo", connect_slowly)
    c10d._connect_hosts("slow", dist.get_rank(), dist.get_world_size(), 60)
    assert store.add("connected", 0) == dist.get_world_size()
