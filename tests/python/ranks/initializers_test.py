"""Writes to the parameters of zero.Init give the values that they give in plain PyTorch."""

import copy

import pytest
import torch
import torch.distributed as dist
from support import Regression, assert_close, assert_same_weights, seeded, start
from torch import nn

import drawbar
from drawbar import zero


def initialize(model):
    first, second, third = model.blocks
    nn.init.normal_(first.weight, std=0.3)
    first.weight.data[2].zero_()
    nn.init.xavier_uniform_(second.weight, generator=torch.Generator().manual_seed(5))
    second.bias.data.mul_(3).add_(1)
    third.weight.data.t()[1] = 7
    third.bias.data *= 2
    nn.init.kaiming_uniform_(model.head.weight)
    nn.init.ones_(model.head.bias)
    return torch.rand(1)


def sharded_model():
    with zero.Init():
        return seeded(Regression)


@pytest.mark.parametrize("only_first_rank", [False, True])
def test_initializers_work_on_sharded_parameters(only_first_rank):
    reference, model = seeded(Regression), sharded_model()
    next_number = seeded(lambda: initialize(reference), 1)
    if dist.get_rank() == 0 or not only_first_rank:
        assert seeded(lambda: initialize(model), 1) == next_number
    assert_same_weights(start(copy.deepcopy(model), 3), reference, 0)
    for _ in range(2):
        with zero.GatheredParameters(model.parameters()):
            assert_close(model.state_dict(), reference.state_dict(), 0)


def test_a_call_that_needs_more_than_new_values_is_refused():
    weight = sharded_model().head.weight
    for call in lambda: weight.data.mul_(torch.ones(7)), weight.t_, weight.half().zero_:
        with pytest.raises(drawbar.Error, match="GatheredParameters"):
            call()


def test_from_pretrained_leaves_the_loaded_weights_alone():
    def _initialize_missing_keys():
        with zero.GatheredParameters(model.head.bias, modifier_rank=0):
            initialize(model)

    reference, model = seeded(Regression), sharded_model()
    _initialize_missing_keys()
    nn.init.ones_(reference.head.bias)
    assert_same_weights(start(model, 3), reference, 0)


def test_a_constructor_may_write_through_an_earlier_view(monkeypatch):
    monkeypatch.setattr("drawbar._zero.init.MOST_WHOLE_BYTES", 0)
    with zero.Init():
        layer = nn.Linear(3, 3)
        row = layer.weight.data[0]
        later = Regression()
        assert "ds_tensor" in vars(later.blocks[0].weight)
        row.fill_(5)
    with zero.GatheredParameters(layer.weight):
        assert layer.weight[0].eq(5).all()
