"""Models that use their weights in unusual ways give one PyTorch process's results."""

import copy
import dataclasses
import gc

import pytest
import torch
import torch.distributed as dist
from support import (
    BATCH,
    STAGES,
    Regression,
    assert_close,
    assert_same_weights,
    check_against_one_process,
    config_for,
    own_share,
    regression_batches,
    seeded,
    sgd,
    start,
    train,
    train_alone,
)
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.utils.checkpoint import checkpoint

import drawbar


class StockLayers(Regression):
    """Attention reads its child's weight, and an LSTM keeps a list of its own."""

    def __init__(self):
        super().__init__()
        self.encoder = nn.TransformerEncoder(
            nn.TransformerEncoderLayer(7, 1, 9, dropout=0, batch_first=True), 2, enable_nested_tensor=False
        )
        self.recurrent = nn.ModuleList([nn.LSTM(7, 7, batch_first=True)])

    def features(self, x):
        return self.recurrent[0](self.encoder(torch.stack([x, super().features(x)], 1)))[0][:, -1]


class Tied(Regression):
    def __init__(self):
        super().__init__()
        self.blocks[2].weight = self.blocks[0].weight
        self.extra = self.blocks[1].bias


class Frozen(Regression):
    def __init__(self):
        super().__init__()
        self.blocks[0].requires_grad_(False)
        self.blocks[1].weight.requires_grad_(False)


class Parametrized(Regression):
    def __init__(self):
        super().__init__()
        nn.utils.parametrizations.weight_norm(self.blocks[0])
        nn.utils.parametrizations.spectral_norm(self.blocks[1])


class CalledTwice(Regression):
    def features(self, x):
        return super().features(super().features(x))


class ReentrantTwice(Regression):
    """Autograd finishes each gradient twice."""

    def features(self, x):
        for block in [*self.blocks] * 2:
            x = checkpoint(block, x if x.requires_grad else x.clone().requires_grad_(), use_reentrant=True).tanh()
        return x


@dataclasses.dataclass(frozen=True)
class Row:
    values: torch.Tensor


class Table(nn.Module):
    def __init__(self):
        super().__init__()
        self.rows = nn.Parameter(torch.randn(4, 7))

    def forward(self):
        return Row(self.rows[1])


class ReadsOutside(Regression):
    """It reads a block's weight after the block, gets a view of one as a result, and never calls another."""

    def __init__(self):
        super().__init__()
        self.tables = nn.ModuleList([Table(), nn.Linear(7, 7)])

    def features(self, x):
        transposed = self.blocks[0].weight.T
        return super().features(x + self.tables[0]().values) @ transposed + self.tables[1].bias


class Clamping(Regression):
    def features(self, x):
        self.blocks[1].weight.data.clamp_(-0.1, 0.1)
        return super().features(x)


class SometimesUnused(Regression):
    """Decay and momentum must rest with a layer. Only the first sample uses the second one."""

    def __init__(self):
        super().__init__()
        self.never, self.odd, self.first = nn.Linear(7, 7), nn.Linear(7, 7), nn.Linear(7, 7)
        self.register_buffer("calls", torch.tensor(0))

    def forward(self, x, y, is_first):
        self.calls = self.calls + 1
        x = self.odd(x) if self.calls % 2 else x
        return super().forward(x + self.first(x) * is_first if is_first.any() else x, y)


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize(
    "make", [StockLayers, Tied, Frozen, Parametrized, CalledTwice, ReentrantTwice, ReadsOutside, Clamping]
)
def test_model(make, stage):
    check_against_one_process(make, regression_batches(), stage)


@pytest.mark.parametrize("stage", STAGES)
def test_unused_weights(stage):
    batches = [batch | {"is_first": torch.arange(BATCH)[:, None] == 0} for batch in regression_batches()]
    check_against_one_process(SometimesUnused, batches, stage)


class Router(nn.Module):
    def __init__(self):
        super().__init__()
        self.branches = nn.ModuleList(nn.Linear(7, 7) for _ in range(3))

    def forward(self, x):
        return torch.stack([self.branches[int(row.argmax()) % 3](row) for row in x])


class Routed(Regression):
    def __init__(self):
        super().__init__()
        self.router = Router()
        drawbar.set_z3_leaf_modules(self, [Router])

    def features(self, x):
        return super().features(self.router(x))


def test_ranks_may_take_different_paths_within_a_leaf_module():
    check_against_one_process(Routed, regression_batches(), 3)


def test_reentrant_checkpointing_gathers_one_block_at_a_time():
    model = seeded(ReentrantTwice)
    engine = start(model, 3)
    most = []

    def count(_):
        most.append(sum(engine._native.has_values(block.weight) for block in model.blocks))

    model.blocks[0].weight.register_hook(count)
    train(engine, regression_batches(1))
    assert most == [1, 1]


@pytest.mark.parametrize("stage", [2, 3])
def test_compile(stage):
    reference = seeded(Regression)
    expected = train_alone(reference, sgd(reference.parameters()), regression_batches())
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph.code)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    class Block(nn.Sequential):
        def forward(self, x):
            return self[0](x)

    torch.compiler.reset()
    model = seeded(Regression)
    model.blocks = nn.ModuleList(map(Block, model.blocks))
    assert_close(train(start(torch.compile(model, backend=backend), stage), regression_batches()), expected)
    assert any("linear" in code and "modules_0_parameters_weight" in code for code in graphs)


def test_two_engines_take_turns_and_one_only_runs_forward():
    reference, teacher = seeded(Regression), seeded(Regression, 5)
    expected = train_alone(reference, sgd(reference.parameters()), regression_batches())
    frozen, optimizer, _, _ = drawbar.initialize(model=copy.deepcopy(teacher), config=config_for(3))
    engines = start(seeded(Regression), 3), start(seeded(Regression), 2)
    for batch, loss in zip(regression_batches(), expected, strict=True):
        assert_close([train(engine, [batch])[0] for engine in engines], [loss, loss])
        assert_close(frozen(**batch), teacher(**batch))
    assert optimizer is None
    with pytest.raises(drawbar.Error, match="nothing to train"):
        frozen.backward(frozen(**batch))


def test_a_second_engine_takes_over_a_sharded_model():
    first, reference = check_against_one_process(Regression, regression_batches(), 3)
    second = start(first.module, 3)
    assert_close(
        train(second, regression_batches()), train_alone(reference, sgd(reference.parameters()), regression_batches())
    )
    with pytest.raises(drawbar.Error, match="taken over"):
        first.step()


def test_a_sharded_weight_has_its_values_wherever_it_is_read():
    engine, reference = check_against_one_process(Regression, regression_batches(), 3)
    model, weight = engine.module, engine.blocks[1].weight
    for read in (
        lambda one: one.blocks[1].weight.sum(),
        lambda one: one.state_dict()["blocks.1.weight"].cpu().numpy(),
        lambda one: one.blocks[1].weight.T + 0,
        lambda one: torch.cat([block.weight for block in one.blocks]),
        lambda one: torch.tensor(one.blocks[2].weight.detach().tolist()),
        lambda one: torch.asarray(one.blocks[0].weight, dtype=torch.float64, requires_grad=False),
        lambda one: torch.from_dlpack(one.blocks[1].weight.detach()),
        lambda one: copy.deepcopy(one).blocks[1].weight,
    ):
        assert_close(read(model), read(reference))
    assert (weight.shape, weight.numel(), model.to("cpu"), repr(weight)[:7]) == ((7, 7), 49, model, "Sharded")

    with drawbar.GatheredParameters(model.parameters()):
        state, twin = model.state_dict(), copy.deepcopy(model)
    assert_close(state, reference.state_dict())
    batch = regression_batches()[0]
    train(engine, [batch])
    assert_close(twin(**batch), reference(**batch))

    engine = model = None
    gc.collect()
    with pytest.raises(drawbar.Error, match="while its engine lives"):
        weight.sum()


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize(
    "precision", [{"type": "fp32"}, *({"type": "bf16", "params": {"compute": way}} for way in ("native", "fp32"))]
)
def test_writes_are_not_lost(precision, stage):
    engine = start(seeded(Regression), stage, lambda parameters: torch.optim.SGD(parameters, lr=0), precision=precision)
    head, weight, bias = engine.head.weight, engine.blocks[0].weight, engine.blocks[1].bias
    for value in 0.5, 0.25:
        head.data[0, 2:] = value
        with drawbar.GatheredParameters(weight, modifier_rank=0):
            if dist.get_rank() == 0:
                weight.data.fill_(value)
        with drawbar.GatheredParameters(bias):
            bias.data = torch.full_like(bias, value)
        train(engine, regression_batches(1))
        with drawbar.GatheredParameters([weight, bias]):
            assert all(part.eq(value).all() for part in (head[0, 2:], weight, bias))
        assert drawbar.safe_get_full_fp32_param(weight).eq(value).all()


def test_a_replaced_layer_is_refused():
    engine = start(seeded(Regression), 2)
    engine.module.head = nn.Linear(7, 1)
    for use in engine.full_state_dict, lambda: train(engine, regression_batches(1)):
        with pytest.raises(drawbar.Error, match=r'"head\.weight" has been added, replaced'):
            use()


def test_engines_may_share_a_frozen_module_unless_it_is_sharded():
    first, second, third = seeded(Frozen), seeded(Frozen), seeded(Frozen)
    second.blocks[0] = third.blocks[0] = first.blocks[0]
    engines = start(first, 2), start(second, 2)
    expected = train(engines[0], regression_batches())
    assert train(engines[1], regression_batches()) == expected

    sharded = start(third, 3)
    with pytest.raises(drawbar.InputError, match="give each engine its own copy"):
        start(second, 3)
    assert_close(train(sharded, regression_batches()), expected)


def test_full_weights_have_the_keys_of_the_state_dict():
    def wrapped():
        model = Regression()
        model.blocks = nn.ModuleList(map(checkpoint_wrapper, model.blocks))
        return model

    check_against_one_process(wrapped, regression_batches(), 3)


def test_buffers_follow_a_16_bit_model_that_computes_in_fp32():
    precision = {"type": "bf16", "params": {"compute": "fp32"}}
    model = seeded(Regression)
    model.blocks.append(nn.BatchNorm1d(7))
    train(start(model.bfloat16(), 2, precision=precision), regression_batches(1))
    assert model.blocks[3].running_mean.dtype == torch.float32


@pytest.mark.parametrize("stage", STAGES)
def test_parameters_outside_the_optimizer_are_left_alone(stage):
    check_against_one_process(Regression, regression_batches(), stage, lambda parameters: sgd(list(parameters)[2:]))


@pytest.mark.parametrize("stage", [0, 1, 2, 3])
@pytest.mark.parametrize(
    "way", ["engine counts", "caller sets boundary", "caller divides", "several backward", "short window"]
)
def test_accumulation(way, stage):
    reference, batches = seeded(Regression), regression_batches(6)
    optimizer = sgd(reference.parameters())
    windows = [batches[:3], batches[3:5] if way == "short window" else batches[3:]]
    engine = start(seeded(Regression), stage, train_batch_size=3 * BATCH, gradient_accumulation_steps=3)
    for window in windows:
        optimizer.zero_grad()
        for place, batch in enumerate(window, 1):
            (reference(**batch) / 3).backward()
            loss, is_last = engine(**own_share(batch)), place == len(window)
            if way.startswith("caller"):
                engine.set_gradient_accumulation_boundary(is_last)
            if way == "several backward":
                engine.backward(loss * 0.25, retain_graph=True)
                loss = loss * 0.75
            engine.backward(loss / 3 if way == "caller divides" else loss, scale_wrt_gas=way != "caller divides")
            if way == "short window":
                engine.set_gradient_accumulation_boundary(is_last or None)
            assert engine.is_gradient_accumulation_boundary() == is_last
            if is_last:
                assert_close(drawbar.safe_get_full_grad(engine.blocks[1].weight), reference.blocks[1].weight.grad, 1e-6)
            if is_last or not way.startswith("caller"):
                engine.step()
        optimizer.step()
        assert_close(
            engine.get_global_grad_norm(),
            torch.nn.utils.get_total_norm([p.grad for p in reference.parameters()]).item(),
        )
    assert engine.global_steps == 2
    assert_same_weights(engine, reference, 1e-6)
