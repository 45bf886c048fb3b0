"""Draws sequences of things that loops do, and holds the engine to one PyTorch process that does the same."""

import copy
import os
import random

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from support import BATCH, assert_close, config_for, seeded
from torch import nn

import drawbar

WIDTH, DEPTH, STEPS = 7, 4, 5
SEEDS = range(int(os.environ.get("PROPERTY_SEEDS", "10")))
OPTIMIZERS = {
    "a plugin": lambda groups: torch.optim.SGD(groups, lr=0.05, momentum=0.9, weight_decay=0.1),
    # With this eps, Adam neither hides a wrong scale nor magnifies rounding.
    "a plugin that counts steps": lambda groups: torch.optim.AdamW(groups, lr=0.02, eps=0.1),
    "in Python": lambda groups: torch.optim.RMSprop(groups, lr=0.02, eps=0.1, momentum=0.5),
}


class Skipping(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(DEPTH))
        self.head = nn.Linear(WIDTH, 1)

    def forward(self, x, path, failing=None):
        target = x.sum(1, keepdim=True) / 2
        for number in path:
            x = self.blocks[number](x).tanh()
            if number == failing and x.requires_grad:
                x.register_hook(run_out_of_memory)
        return F.mse_loss(self.head(x), target)


def run_out_of_memory(_):
    raise torch.OutOfMemoryError("out of memory")


class Side:
    """A model, a temperature that belongs to the loss, and their optimizer."""

    def __init__(self, make_optimizer):
        self.model = seeded(Skipping)
        self.model.blocks[0].requires_grad_(False)
        self.temperature = nn.Parameter(torch.ones(()))
        self.optimizer = make_optimizer(self.model.parameters())

    def parameters(self):
        return list(self.model.parameters())


class Run:
    def __init__(self, stage, seed, folder):
        self.random, self.folder = random.Random(f"{stage} {seed}"), folder
        self.make_optimizer = OPTIMIZERS[self.random.choice(sorted(OPTIMIZERS))]
        self.accumulation = self.random.choice((1, 1, 2, 3))
        self.plain, self.ours = Side(self.make_optimizer), Side(self.make_optimizer)
        self.sides = self.plain, self.ours
        self.has_temperature, self.backups = False, []
        self.start(stage)

    def start(self, stage):
        config = config_for(stage, gradient_accumulation_steps=self.accumulation)
        config["train_batch_size"] = BATCH * self.accumulation
        self.engine = drawbar.initialize(model=self.ours.model, optimizer=self.ours.optimizer, config=config)[0]

    def trained(self, side):
        return [p for p, own in zip(side.parameters(), self.ours.parameters(), strict=True) if self.engine._trains(own)]

    def noise(self, *shape):
        return torch.randn(shape, generator=torch.Generator().manual_seed(self.random.getrandbits(30)))

    def any_parameter(self, with_gradient=False):
        """Returns it as each side has it."""
        pairs = zip(self.plain.parameters(), self.ours.parameters(), strict=True)
        return self.random.choice([pair for pair in pairs if not with_gradient or pair[0].grad is not None])

    def losses(self, failing=None):
        """Returns the loss of all ranks for PyTorch, and this rank's for the engine."""
        shares = self.noise(BATCH, WIDTH).chunk(dist.get_world_size())
        paths = [[n for n in range(DEPTH) if self.random.random() < 0.7] for _ in shares]
        paths = paths if self.random.random() < 0.5 and failing is None else [list(range(DEPTH))] * len(shares)
        losses = [
            sum(self.plain.model(share, path) for share, path in zip(shares, paths, strict=True)) / len(shares),
            self.engine(shares[dist.get_rank()], paths[dist.get_rank()], failing),
        ]
        if self.has_temperature:
            losses = [loss * side.temperature for loss, side in zip(losses, self.sides, strict=True)]
        if self.random.random() < 0.2:
            losses = [loss + p.pow(2).sum() / 10 for loss, p in zip(losses, self.any_parameter(), strict=True)]
        return losses

    def backward(self):
        plain, ours = self.losses()
        (plain / self.accumulation).backward()
        self.engine.backward(ours) if self.random.random() < 0.5 else ours.backward()

    # These acts come between a backward and `step`.

    def drop_and_repeat(self):
        sets_to_none = self.random.random() < 0.5
        self.plain.optimizer.zero_grad(sets_to_none)
        self.random.choice((self.engine, self.engine.optimizer, self.ours.optimizer)).zero_grad(sets_to_none)
        self.backward()

    def drop_one(self):
        for parameter in self.any_parameter(with_gradient=True):
            if parameter.shape != (1,):  # the head's bias keeps a gradient for the other acts
                parameter.grad = None

    def change_one(self):
        change = self.random.choice(
            [
                lambda p: p.grad.zero_(),
                lambda p: p.grad.mul_(0.3),
                lambda p: p.grad.data.div_(torch.tensor(2.0)),
                lambda p: p.grad[0].fill_(0.1),
                lambda p: p.grad.add_(p.detach(), alpha=0.1),
                lambda p: setattr(p, "grad", p.grad.sign() / 10),
            ]
        )
        for parameter in self.any_parameter(with_gradient=True):
            change(parameter)

    def clip(self):
        order = self.random.choice((2, 2, float("inf")))
        assert_close(*(nn.utils.clip_grad_norm_(side.parameters(), 0.2, order) for side in reversed(self.sides)))

    def clip_values(self):
        for side in self.sides:
            nn.utils.clip_grad_value_(side.parameters(), 0.05)

    def read_gradient(self):
        plain, ours = self.any_parameter(with_gradient=True)
        assert_close(ours.grad.norm(), plain.grad.norm())
        assert_close(ours.grad.clone(), plain.grad)
        assert_close(drawbar.safe_get_full_grad(ours), plain.grad)

    # These come at any time.

    def write(self):
        parameters = self.any_parameter()
        values = self.noise(*parameters[0].shape) / 3

        def perturb_and_restore(parameter):
            self.backups.append(parameter.data.clone())
            parameter.data.add_(values)
            parameter.data = self.backups[-1]

        write = self.random.choice(
            [
                lambda p: p.mul_(0.9),
                lambda p: p.data.copy_(values),
                lambda p: p.data[0].zero_(),
                lambda p: setattr(p, "data", values.clone()),
                perturb_and_restore,
            ]
        )
        is_gathered = self.random.random() < 0.3
        with torch.no_grad(), drawbar.GatheredParameters(parameters[1], enabled=is_gathered):
            for parameter in parameters:
                write(parameter)

    def read_weight(self):
        plain, ours = self.any_parameter()
        assert_close(torch.tensor(ours.tolist()), plain.detach())

    # These come before a micro-batch.

    def fail_and_repeat(self):
        print("fail_and_repeat")
        has_earlier = any(p.grad is not None for p in self.plain.parameters())
        _, loss = self.losses(failing=self.random.randrange(1, DEPTH))
        try:
            self.engine.backward(loss) if self.random.random() < 0.5 else loss.backward()
        except torch.OutOfMemoryError:
            self.engine.zero_grad()
        else:  # the frozen blocks have ended the backward before it failed
            self.engine.discard_gradients()
            self.plain.optimizer.zero_grad()
        try:
            self.backward()
        except drawbar.Error as error:
            assert has_earlier and "discard_gradients" in str(error)
            self.engine.discard_gradients()
            self.plain.optimizer.zero_grad()

    def swap_weights(self):
        """Evaluates and saves other weights, as with an exponential moving average."""
        averages = [self.noise(*p.shape) / 3 for p in self.plain.parameters()]
        x, losses = self.noise(2, WIDTH), []
        for side in self.sides:
            trained = [p.data for p in side.parameters()]
            for parameter, average in zip(side.parameters(), averages, strict=True):
                parameter.data = average.clone()
            with torch.no_grad():
                losses.append(side.model(x, range(DEPTH)))
            if side is self.ours:
                self.engine.save_checkpoint(self.folder / "averaged")
            for parameter, values in zip(side.parameters(), trained, strict=True):
                parameter.data = values
        assert_close(*losses)

    def freeze_or_unfreeze(self):
        number, trains = self.random.randrange(DEPTH), self.random.random() < 0.6
        for side in self.sides:
            side.model.blocks[number].requires_grad_(trains)

    def add_group(self):
        for side in self.sides if not self.has_temperature else ():
            side.optimizer.add_param_group({"params": [side.temperature], "lr": 0.01})
        self.has_temperature = True

    # These come between steps.

    def reset_state(self):
        resets_all = self.random.random() < 0.3
        for side, parameter in zip(self.sides, self.any_parameter(), strict=True):
            for key, value in side.optimizer.state.get(parameter, {}).items():
                if key != "step":
                    value.mul_(0.5)
            if resets_all:
                side.optimizer.state.clear()

    def exchange_state(self):
        """Each side loads the other's state."""
        plain, ours = (copy.deepcopy(side.optimizer.state_dict()) for side in self.sides)
        assert sorted(ours["state"]) == sorted(key for key, state in plain["state"].items() if state)
        self.plain.optimizer.load_state_dict(ours)
        self.ours.optimizer.load_state_dict(plain)

    def resume_elsewhere(self):
        self.engine.save_checkpoint(self.folder / "run")
        trains = [p.requires_grad for p in self.ours.parameters()]
        self.ours = Side(self.make_optimizer)
        self.sides = self.plain, self.ours
        if self.has_temperature:
            self.ours.optimizer.add_param_group({"params": [self.ours.temperature], "lr": 0.01})
        self.start(self.random.randrange(4))
        self.engine.load_checkpoint(self.folder / "run")
        for parameter, requires_grad in zip(self.ours.parameters(), trains, strict=True):
            parameter.requires_grad_(requires_grad)

    def do_some(self, *acts):
        while self.random.random() < 0.55:
            act = self.random.choice(acts)
            print(act.__name__)
            act()

    def step(self):
        at_any_time = self.write, self.read_weight
        self.do_some(self.reset_state, self.exchange_state, self.resume_elsewhere)
        for _ in range(self.accumulation):
            self.engine.zero_grad()
            self.do_some(self.swap_weights, self.freeze_or_unfreeze, self.add_group, *at_any_time)
            if self.random.random() < 0.2:
                self.fail_and_repeat()
            self.backward()
            changes = self.drop_and_repeat, self.drop_one, self.change_one, self.clip, self.clip_values
            self.do_some(self.backward, self.read_gradient, *changes, *at_any_time)
            print("step")
            is_last = self.engine.is_gradient_accumulation_boundary()
            self.ours.optimizer.step() if is_last and self.random.random() < 0.3 else self.engine.step()
        self.plain.optimizer.step()
        self.plain.optimizer.zero_grad()


@pytest.mark.parametrize("seed", SEEDS)
@pytest.mark.parametrize("stage", range(4))
def test_any_sequence_of_acts_gives_the_result_of_one_process(stage, seed, shared_folder):
    run = Run(stage, seed, shared_folder)
    for _ in range(STEPS):
        run.step()
        assert_close(run.ours.temperature, run.plain.temperature, 2e-5)
        assert_close([drawbar.safe_get_full_fp32_param(p) for p in run.trained(run.ours)], run.trained(run.plain), 2e-5)
    assert run.engine.global_steps == STEPS
    assert_close([p.detach().clone() for p in run.ours.parameters()], run.plain.parameters(), 2e-5)
