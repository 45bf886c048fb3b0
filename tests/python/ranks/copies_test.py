"""Under an `mpu`, a shard without Megatron's mark is refused, and a copy still gets the first rank's values."""

import types

import pytest
import torch
import torch.distributed as dist
from support import BATCH, Regression, assert_same_weights, config_for, regression_batches, seeded, sgd, train_alone
from torch import nn

import drawbar

MPU = types.SimpleNamespace(get_model_parallel_group=lambda: dist.group.WORLD)


def start(model):
    return drawbar.initialize(model=model, optimizer=sgd, config=config_for(1), mpu=MPU)[0]


def mark(tensor):
    vars(tensor).update(tensor_model_parallel=True, partition_dim=0)


class Columns(nn.Linear):
    """Each rank computes one column of the output, and has that column's target."""

    def __init__(self, communicates=False):
        super().__init__(4, 1)
        self.communicates = communicates
        nn.init.zeros_(self.bias)

    def forward(self, x):
        if self.communicates:
            dist.all_reduce(x)
        return (super().forward(x) - dist.get_rank()).square().mean()


@pytest.mark.parametrize("name", ["weight", "slopes"])
def test_a_shard_that_ranks_with_one_seed_have_cut_is_refused_before_it_is_overwritten(name):
    model = seeded(Columns)
    model.register_buffer("slopes", torch.zeros(2))
    shard = getattr(model, name)
    shard.data.fill_(dist.get_rank())
    with pytest.raises(drawbar.InputError, match=f'"{name}" counts as a copy.*tensor_model_parallel = True'):
        start(model)
    mark(shard)
    start(model)
    assert shard.eq(dist.get_rank()).all()


def test_a_shard_that_each_rank_has_drawn_is_refused_when_the_model_communicates():
    engine = start(seeded(lambda: Columns(communicates=True), dist.get_rank()))
    with pytest.raises(drawbar.InputError, match=r'"weight" counts as a copy.*communicates'):
        engine(torch.ones(BATCH, 4))


def test_a_shard_that_begins_as_zeros_is_refused_before_its_first_update():
    model = seeded(Columns, dist.get_rank())
    mark(model.weight)
    engine = start(model)
    engine.backward(engine(torch.ones(BATCH, 4)))
    with pytest.raises(drawbar.InputError, match=r'"bias" counts as a copy.*other gradients'):
        engine.step()
    assert model.bias == 0


@pytest.mark.parametrize("says_so", [False, True])
def test_copies_may_start_from_other_random_values(says_so):
    reference, batches = seeded(Regression), regression_batches()
    train_alone(reference, sgd(reference.parameters()), batches)
    model = seeded(Regression, dist.get_rank())
    for parameter in model.parameters() if says_so else ():
        torch.manual_seed(0)
        parameter.tensor_model_parallel = False
    engine = start(model)
    for batch in batches:
        engine.backward(engine(**batch))
        engine.step()
    assert_same_weights(engine, reference)


def test_copies_may_have_their_own_dropout():
    engine = start(seeded(lambda: nn.Sequential(nn.Linear(4, 9), nn.Dropout()), dist.get_rank()))
    engine.backward(engine(torch.ones(1, 4)).sum())
    engine.step()


def test_zero_init_without_the_mpu_is_refused_for_a_shard():
    with drawbar.zero.Init():
        model = Columns()
        mark(model.weight)
    with pytest.raises(drawbar.InputError, match="pass it the `mpu` too"):
        start(model)
