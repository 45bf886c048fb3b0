"""Any optimizer and scheduler gives one PyTorch process's results."""

import functools

import pytest
import torch
import torch.distributed as dist
from optimizers import FOREIGN, in_two_groups, schedule_free
from support import (
    STAGES,
    Regression,
    assert_close,
    assert_same_weights,
    check_against_one_process,
    config_for,
    regression_batches,
    seeded,
    sgd,
    start,
    train,
    train_alone,
)
from torch import optim
from torch.optim import lr_scheduler

import drawbar

STOCK = [
    functools.partial(optim.Adam, lr=0.01, weight_decay=0.1),
    lambda parameters: optim.AdamW(parameters, lr=torch.tensor(0.01), weight_decay=0.1),
    functools.partial(optim.SGD, lr=0.05, momentum=0.9, nesterov=True),
    functools.partial(optim.Adagrad, lr=0.05, initial_accumulator_value=0.5),
    functools.partial(optim.Adafactor, lr=0.05),
]


@pytest.mark.parametrize("stage", [1, 3])
@pytest.mark.parametrize("make", STOCK)
def test_a_stock_optimizer_becomes_its_plugin(make, stage):
    engine, _ = check_against_one_process(Regression, regression_batches(), stage, in_two_groups(make))
    assert engine._foreign is None


@pytest.mark.parametrize("stage", [0, 1, 2, 3])
@pytest.mark.parametrize("name", FOREIGN)
def test_a_foreign_optimizer(name, stage):
    make, couples = FOREIGN[name]
    engine, _ = check_against_one_process(Regression, regression_batches(8), stage, in_two_groups(make))
    counts = [None] * dist.get_world_size()
    dist.all_gather_object(counts, sum(bool(engine._foreign.own_state_of(p)) for p in engine.parameters()))
    assert sum(counts) == 8
    assert counts[0] == 8 if couples else min(counts) > 0


def test_a_foreign_optimizer_works_on_fp32_masters():
    engine = start(seeded(Regression), 3, lambda parameters: optim.RMSprop(parameters, lr=1e-5), bf16={"enabled": True})
    weight = engine.blocks[0].weight
    before = drawbar.safe_get_full_fp32_param(weight)
    train(engine, regression_batches(1))
    # The first step of RMSprop is ten times its rate, which bf16 could not hold.
    assert_close((drawbar.safe_get_full_fp32_param(weight) - before).abs(), torch.full((7, 7), 1e-4), 2e-6)
    assert drawbar.safe_get_full_optimizer_state(weight, "square_avg").dtype == torch.float32


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("is_plugin", [False, True])
def test_schedule_free_evaluation_weights(is_plugin, stage):
    reference, batches = seeded(Regression), regression_batches(6)
    optimizer = schedule_free(reference.parameters())
    block = {"type": "ScheduleFreeAdamW", "params": {"lr": 0.01, "warmup_steps": 2}}
    engine = start(seeded(Regression), stage, (lambda _: None) if is_plugin else schedule_free, optimizer=block)
    for part in batches[:3], batches[3:]:
        assert_close(train(engine, part), train_alone(reference, optimizer, part))
        for one in (optimizer,) if is_plugin else (optimizer, engine.optimizer):
            one.eval()
        with engine.evaluation_weights():
            assert_close(engine(**batches[0]), reference(**batches[0]))
        assert_same_weights(engine, reference)
        for one in (optimizer,) if is_plugin else (optimizer, engine.optimizer):
            one.train()


@pytest.mark.parametrize("make", [sgd, STOCK[1], FOREIGN["RMSprop"][0], None])
@pytest.mark.parametrize("is_given", [False, True])
def test_param_groups_are_live(is_given, make):
    """OneCycleLR also writes the momentum or the betas."""

    def one_cycle(optimizer):
        return lr_scheduler.OneCycleLR(optimizer, 0.03, total_steps=10)

    reference, model = seeded(Regression), seeded(Regression)
    optimizer = (make or optim.AdamW)(reference.parameters())
    scheduler = one_cycle(optimizer)
    config = config_for(2, optimizer={"type": "AdamW", "params": {"weight_decay": 0.01}})
    engine, own, _, own_scheduler = drawbar.initialize(
        model=model, optimizer=make, lr_scheduler=one_cycle if is_given else None, config=config
    )
    own_scheduler = own_scheduler or one_cycle(own)
    for step, batch in enumerate(regression_batches(6)):
        if step == 3:
            own.param_groups[0]["weight_decay"] = optimizer.param_groups[0]["weight_decay"] = 0.5
        assert_close(train(engine, [batch]), train_alone(reference, optimizer, [batch], scheduler))
        if not is_given:
            own_scheduler.step()
    assert_same_weights(engine, reference)


@pytest.mark.parametrize("make", [sgd, FOREIGN["RMSprop"][0]])
def test_the_configs_scheduler_drives_any_optimizer(make):
    reference = seeded(Regression)
    optimizer = make(reference.parameters())
    scheduler = lr_scheduler.StepLR(optimizer, 2, 0.5)
    engine = start(seeded(Regression), 3, make, scheduler={"type": "StepLR", "params": {"step_size": 2, "gamma": 0.5}})
    for batch in regression_batches(5):
        assert_close(train(engine, [batch]), train_alone(reference, optimizer, [batch], scheduler))
        assert engine.lr_scheduler.get_last_lr() == engine.get_lr() == pytest.approx(scheduler.get_last_lr())
    assert_same_weights(engine, reference)


def test_model_parameters_may_be_groups_of_the_configs_optimizer():
    def groups_of(model):
        return [{"params": model.blocks.parameters(), "lr": 0.03}, {"params": model.head.parameters()}]

    reference, model = seeded(Regression), seeded(Regression)
    optimizer = optim.AdamW(groups_of(reference), lr=0.01, weight_decay=0)
    expected = train_alone(reference, optimizer, regression_batches())
    config = config_for(3, optimizer={"type": "AdamW", "params": {"lr": 0.01}})
    engine, *_ = drawbar.initialize(model=model, model_parameters=groups_of(model), config=config)
    assert_close(train(engine, regression_batches()), expected)
    state = drawbar.safe_get_full_optimizer_state(model.blocks[2].weight, "exp_avg")
    assert_close(state, optimizer.state[reference.blocks[2].weight]["exp_avg"])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"momentum": 0.9}, "needs other state"),
        ({"maximize": True}, 'no option "maximize"'),
        ({"lr": -1}, '"lr" is -1'),
    ],
)
def test_a_change_that_the_plugin_cannot_follow_is_refused(change, message):
    engine = start(seeded(Regression), 2, lambda parameters: optim.SGD(parameters, lr=0.1))
    engine.optimizer.param_groups[0].update(change)
    with pytest.raises(drawbar.InputError, match=message):
        train(engine, regression_batches(1))


def test_an_overflow_skips_the_step_and_the_scheduler():
    model = seeded(Regression)
    config = config_for(2, fp16={"enabled": True, "initial_scale_power": 30})
    engine, optimizer, _, scheduler = drawbar.initialize(
        model=model, optimizer=sgd, lr_scheduler=lambda one: lr_scheduler.StepLR(one, 1), config=config
    )
    train(engine, regression_batches(1))
    assert (optimizer.overflow, engine.skipped_steps, scheduler.last_epoch) == (True, 1, 0)


def test_a_plateau_is_judged_by_the_mean_over_the_ranks():
    def plateau(optimizer):
        return lr_scheduler.ReduceLROnPlateau(optimizer, patience=0)

    engine, *_ = drawbar.initialize(model=Regression(), optimizer=sgd, lr_scheduler=plateau, config=config_for(0))
    for metric in 1.0, 0.9 if dist.get_rank() == 1 else 2.0:
        engine.backward(engine(**regression_batches()[0]))
        engine.step({"metrics": metric})
    assert engine.get_lr() == pytest.approx([0.005])
