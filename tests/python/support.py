"""Trains a model on all ranks, and the same model in plain PyTorch on the whole batch."""

import copy
import warnings

import simulated
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn

import drawbar

BATCH = 6
STAGES = (0, 2, 3)
SGD = {"type": "SGD", "params": {"lr": 0.05, "momentum": 0.9, "weight_decay": 0.1}}
SGD_ARGUMENTS = {"learning_rate": 0.05, "weight_decay": 0.1}  # the same for transformers


def config_for(stage, **more):
    zero = {"stage": stage, "reduce_bucket_size": 500} | (
        {"stage3_param_persistence_threshold": 0} if stage == 3 else {}
    )
    return {"train_batch_size": BATCH, "gradient_clipping": 0, "zero_optimization": zero, **more}


def seeded(make, seed=0):
    torch.manual_seed(seed)
    return make()


def own_share(batch):
    return {key: value.chunk(dist.get_world_size())[dist.get_rank()] for key, value in batch.items()}


def mean_over_ranks(loss):
    total = loss.detach().double().clone()
    dist.all_reduce(total)
    return total.item() / dist.get_world_size()


def on_first_rank(work):
    dist.barrier()
    if dist.get_rank() == 0:
        work()
    dist.barrier()


def loss_of(output):
    return output if isinstance(output, torch.Tensor) else output.loss


def sgd(parameters):
    """Adam would hide a wrong scale."""
    return torch.optim.SGD(parameters, **SGD["params"])


def train_alone(model, optimizer, batches, scheduler=None):
    losses = []
    for batch in batches:
        optimizer.zero_grad()
        loss = loss_of(model(**batch))
        loss.backward()
        optimizer.step()
        if scheduler:
            scheduler.step()
        losses.append(loss.item())
    return losses


def train(engine, batches):
    losses = []
    for batch in batches:
        loss = loss_of(engine(**own_share(batch)))
        engine.backward(loss)
        engine.step()
        losses.append(mean_over_ranks(loss))
    return losses


def start(model, stage, make_optimizer=sgd, **more):
    return drawbar.initialize(
        model=model, optimizer=make_optimizer(model.parameters()), config=config_for(stage, **more)
    )[0]


def waits_in(work):
    """Counts how often the work waits for the GPU."""
    if simulated.IS_LOADED:
        from simulated_backend import host_waits

        before = host_waits()
        work()
        return host_waits() - before
    with warnings.catch_warnings(record=True) as waits:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        work()
        torch.cuda.set_sync_debug_mode("default")
    return sum("called a synchronizing" in str(wait.message) for wait in waits)


def fused_report(engine):
    """What the engine's line on the fused layers would say now."""
    return engine._fused.report()


def savings(engine):
    """What the engine's line on padding and labels would say now."""
    return engine._fused.savings.report()


def assert_close(actual, expected, tolerance=1e-4):
    torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance, check_dtype=False)


def assert_same_weights(engine, reference, tolerance=1e-4):
    if (state := engine.full_state_dict(torch.float32)) is not None:
        assert_close(state, dict(reference.state_dict()), tolerance)


def check_against_one_process(make_model, batches, stage, make_optimizer=sgd):
    """Returns the engine and the reference."""
    reference = seeded(make_model)
    first = copy.deepcopy(reference.state_dict())
    expected = train_alone(reference, make_optimizer(reference.parameters()), batches)
    assert max((value - first[key]).abs().max() for key, value in reference.state_dict().items()) > 2e-3
    engine = start(seeded(make_model), stage, make_optimizer)
    assert_close(train(engine, batches), expected)
    assert_same_weights(engine, reference)
    return engine, reference


class Regression(nn.Module):
    def __init__(self, width=7, depth=3):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Linear(width, width) for _ in range(depth))
        self.head = nn.Linear(width, 1)

    def features(self, x):
        for block in self.blocks:
            x = block(x).tanh()
        return x

    def forward(self, x, y):
        return F.mse_loss(self.head(self.features(x)).float(), y.float())


def regression_batches(steps=4, width=7):
    inputs = seeded(lambda: torch.randn(steps, BATCH, width), 1)
    return [{"x": x, "y": x.sum(1, keepdim=True) / 2} for x in inputs]
