"""What is right in one PyTorch process is right under the engine, or an error. These cases are not drawn at random."""

import copy
import gc
import pickle

import pytest
import torch
import torch.distributed as dist
from support import (
    BATCH,
    SGD,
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
from torch.nn.utils import clip_grad_value_ as clip_value
from torch.utils.checkpoint import checkpoint

import drawbar

BATCHES = regression_batches()
IMPATIENT = {"communication": {"type": "shm", "params": {"timeout_s": 20}}}


def pair(stage, make=Regression, **more):
    plain, model = seeded(make), seeded(make)
    return plain, model, start(model, stage, **more)


def accumulating(steps):
    return {"gradient_accumulation_steps": steps, "train_batch_size": steps * BATCH}


def step_alone(model):
    sgd(model.parameters()).step()


# Gradients.


@pytest.mark.parametrize("precision", [{}, {"fp16": {"enabled": True, "loss_scale": 128}}])
def test_one_loss_gives_two_engines_and_a_free_tensor_their_whole_gradients(precision):
    def make():
        return nn.ModuleDict({"encoder": nn.Linear(7, 7), "rest": Regression()})

    plain, model = seeded(make), seeded(make)
    first, second = start(model.encoder, 3, **accumulating(3)), start(model.rest, 2, **accumulating(3), **precision)
    plain_gain, gain = torch.ones((), requires_grad=True), torch.ones((), requires_grad=True)
    for batch in BATCHES[:3]:
        (plain.rest(plain.encoder(batch["x"]) * plain_gain, batch["y"]) / 3).backward()
        own = own_share(batch)
        second.backward(second(first(own["x"]) * gain, own["y"]))
        first.step()
        second.step()
    step_alone(plain)
    dist.all_reduce(gain.grad)
    tolerance = 2e-3 if precision else 1e-6
    assert_close(gain.grad / dist.get_world_size(), plain_gain.grad, tolerance)
    assert_same_weights(first, plain.encoder, tolerance / 10)
    assert_same_weights(second, plain.rest, tolerance)


@pytest.mark.parametrize("uses_engines", [True, False])
def test_a_gan_drops_what_the_generator_leaves_in_the_discriminator_and_still_accumulates(uses_engines):
    plain, _, critic = pair(2, **accumulating(2))
    generator = start(seeded(lambda: nn.Linear(7, 7)), 2, **accumulating(2))
    for batch in BATCHES[:2]:
        (plain(**batch) / 2).backward()
        own = own_share(batch)
        for engine, make_x in (generator, generator), (critic, torch.clone):
            engine.zero_grad()
            loss = critic(make_x(own["x"]), own["y"])
            engine.backward(loss) if uses_engines else loss.backward()
            engine.step()
    step_alone(plain)
    assert_same_weights(critic, plain, 1e-6)


@pytest.mark.parametrize("stage", STAGES)
def test_rank_0_alone_can_log_norms_and_values(stage):
    plain, model, engine = pair(stage)
    plain(**BATCHES[0]).backward()
    engine.backward(engine(**own_share(BATCHES[0])))
    pairs = list(zip(model.parameters(), plain.parameters(), strict=True)) if dist.get_rank() == 0 else []
    for ours, theirs in pairs:
        assert_close(ours.grad.data.norm(2), theirs.grad.norm(), 1e-6)
    dist.barrier()  # the norms have needed no other rank
    for ours, theirs in pairs:
        assert_close(torch.from_numpy(ours.grad.cpu().numpy()), theirs.grad, 1e-6)
        assert_close(ours.sum(), theirs.sum(), 1e-6)
    engine.step()
    step_alone(plain)
    assert_same_weights(engine, plain, 1e-6)


@pytest.mark.parametrize("make_optimizer", [sgd, lambda parameters: torch.optim.RMSprop(parameters, 0.01, eps=0.1)])
def test_rank_0_alone_reads_the_values_from_before_a_change_by_all(make_optimizer):
    plain, model, engine = pair(3, make_optimizer=make_optimizer)
    reference = make_optimizer(plain.parameters())
    train(engine, BATCHES[:1])
    train_alone(plain, reference, BATCHES[:1])
    reference.zero_grad()
    plain(**BATCHES[1]).backward()
    engine.backward(engine(**own_share(BATCHES[1])))

    def state_of(one, optimizer):
        return [value.clone() for p in one.parameters() for key, value in optimizer.state[p].items() if key != "step"]

    for read, change in [
        (lambda one, _: [p.grad.clone() for p in one.parameters()], lambda one, _: clip_value(one.parameters(), 0.01)),
        (
            lambda one, _: [p.clone() for p in one.parameters()],
            lambda one, _: [p.data.mul_(2) for p in one.parameters()],
        ),
        (state_of, lambda _, optimizer: optimizer.state.clear()),
        (lambda one, _: one.head.weight.grad.clone(), lambda one, _: setattr(one.head.weight, "grad", None)),
    ]:
        if dist.get_rank() == 0:
            assert_close(read(model, engine.optimizer), read(plain, reference), 1e-5)
        change(model, engine.optimizer)
        change(plain, reference)
    engine.step()
    reference.step()
    assert_same_weights(engine, plain, 1e-5)


@pytest.mark.parametrize("stage", STAGES)
def test_ranks_may_run_different_numbers_of_backwards(stage):
    plain, _, engine = pair(stage)
    for rank in range(dist.get_world_size()):
        for batch in BATCHES[:rank]:
            (plain(**batch) / dist.get_world_size()).backward()
    for batch in BATCHES[: dist.get_rank()]:
        engine.backward(engine(**batch))
    engine.step()
    step_alone(plain)
    assert_same_weights(engine, plain, 1e-6)


def test_a_loss_of_its_own_under_reentrant_checkpointing_is_one_backward():
    class Checkpointed(Regression):
        def forward(self, x, y):
            x = x.clone().requires_grad_()
            for layer in (*self.blocks, self.head):
                x = checkpoint(layer, x, use_reentrant=True)
            return (x - y).square().mean()

    plain, model, engine = pair(3, Checkpointed)
    seen = []
    hook = model.blocks[0].weight.register_post_accumulate_grad_hook(lambda _: seen.append(model.head.weight.grad))
    plain(**BATCHES[0]).backward()
    engine(**own_share(BATCHES[0])).backward()
    hook.remove()  # torch's garbage collector cannot follow this hook, so it would keep the engine alive
    assert seen == [None]  # an inner backward's end would have shown the head's gradient
    engine.step()
    step_alone(plain)
    assert_same_weights(engine, plain, 1e-6)


def test_an_unused_parameter_has_no_gradient_and_a_dropped_gradient_is_never_read_as_another():
    def make():
        model = Regression()
        model.unused = nn.Parameter(torch.ones(3))
        return model

    _, model, engine = pair(2, make)
    engine.backward(engine(**own_share(BATCHES[0])))
    assert model.unused.grad is None
    first = model.head.weight.grad
    engine.zero_grad()
    engine.backward(engine(**own_share(BATCHES[1])))
    with pytest.raises(drawbar.Error, match="keep or save a clone"):
        first.sum()


@pytest.mark.parametrize("stage", STAGES)
def test_the_loop_may_average_the_gradients_once_more(stage):
    plain, model, engine = pair(stage)
    plain(**BATCHES[0]).backward()
    engine(**own_share(BATCHES[0])).backward()
    for work in [dist.all_reduce(p.grad, async_op=True) for p in model.parameters()]:
        work.wait()
    for parameter in model.parameters():
        parameter.grad /= dist.get_world_size()
    engine.step()
    step_alone(plain)
    assert_same_weights(engine, plain, 1e-6)


@pytest.mark.parametrize("change", [lambda p: p.grad.mul_(2), lambda p: setattr(p, "grad", None)])
@pytest.mark.parametrize("count", [1, 100])
def test_a_gradient_that_one_rank_alone_changes_is_refused_before_the_update(change, count):
    plain, model, engine = pair(2)
    engine.backward(engine(**own_share(BATCHES[0])))
    for parameter in list(model.parameters())[:count] if dist.get_rank() == 1 else ():
        change(parameter)
    with pytest.raises(drawbar.Error, match=r'gradient of "blocks\.0\.weight" in different ways'):
        engine.step()
    assert_close(list(model.parameters()), list(plain.parameters()), 0)


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("way", ["micro-batches", "backwards", "own backwards", "declared"])
def test_16_bit_gradients_are_summed_in_fp32(stage, way):
    """In bf16, 1 + 2^-8 is 1 again."""
    model = nn.Sequential(nn.Linear(1, 1, bias=False))
    count = 16 if way == "micro-batches" else 1
    engine = start(model, stage, bf16={"enabled": True}, communication_data_type="fp32", **accumulating(count))
    for number, term in enumerate([1.0] + [2**-8] * 15):
        loss = engine(torch.full((1, 1), term * count, dtype=torch.bfloat16)).sum() * (dist.get_rank() == 0)
        if way == "declared":
            engine.set_gradient_accumulation_boundary(number == 15)
        loss.backward() if way == "own backwards" else engine.backward(loss)
        if way == "micro-batches" or number == 15:
            engine.step()
    assert engine.get_global_grad_norm() * dist.get_world_size() == pytest.approx(1 + 15 * 2**-8, abs=2**-8 + 1e-6)


# Weights.


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("precision", [{}, {"bf16": {"enabled": True}}])
def test_a_write_on_one_rank_is_refused_before_the_update_and_before_a_save(stage, precision, shared_folder):
    _, model, engine = pair(stage, **precision)
    if dist.get_rank() == 2:
        model.blocks[1].weight.data[0, 0] = 5
    engine.backward(engine(**own_share(BATCHES[0])))
    for call in engine.step, lambda: engine.save_checkpoint(shared_folder):
        with pytest.raises(drawbar.Error, match=r'different values to the parameter "blocks\.1\.weight"'):
            call()
    assert engine.global_steps == 0


@pytest.mark.parametrize("precision", [{}, {"bf16": {"enabled": True}}])
@pytest.mark.parametrize("move", ["share_memory", "assign"])
def test_a_weight_is_updated_in_the_memory_that_the_program_has_given_it(precision, move):
    untouched, moved = (start(seeded(Regression), 2, **precision) for _ in range(2))
    weight = moved.module.head.weight
    if move == "assign":
        weight.data = weight.data.clone()
    memory = weight.data.share_memory_() if move == "share_memory" else weight.data
    assert train(moved, BATCHES) == train(untouched, BATCHES)
    assert torch.equal(memory, untouched.module.head.weight)


def test_a_forward_may_write_to_its_sharded_weights():
    class Clamped(nn.Linear):
        def forward(self, x):
            self.weight.data.clamp_(-0.2, 0.2)
            return super().forward(x)

    def make():
        model = Regression()
        model.blocks[1] = Clamped(7, 7)
        return model

    check_against_one_process(make, BATCHES, 3)


def test_a_hook_may_write_to_its_sharded_weight():
    def halve(bias):
        bias.data.mul_(0.5)

    def make():
        model = Regression()
        model.blocks[1].bias.register_post_accumulate_grad_hook(halve)
        return model

    check_against_one_process(make, BATCHES, 3)


def test_ordinary_code_copies_saves_and_loads_sharded_weights(tmp_path):
    plain, model, engine = pair(3)
    state = model.state_dict()  # as in PyTorch, it follows the training
    train(engine, BATCHES)
    train_alone(plain, sgd(plain.parameters()), BATCHES)
    torch.save(state, tmp_path / "weights.pt")
    assert_close(torch.load(tmp_path / "weights.pt"), plain.state_dict())
    assert_close(copy.deepcopy(engine)(**BATCHES[0]), plain(**BATCHES[0]))
    assert_close(pickle.loads(pickle.dumps(model.blocks[0].weight)), plain.blocks[0].weight)
    assert_close(nn.utils.parameters_to_vector(model.parameters()), nn.utils.parameters_to_vector(plain.parameters()))
    other = seeded(Regression, 5)
    model.load_state_dict(other.state_dict())
    assert_same_weights(engine, other, 0)


def test_a_sharded_weight_takes_initializers_and_formats_but_no_cast():
    plain, model, _ = pair(3)
    for one in plain, model:
        seeded(lambda one=one: nn.init.trunc_normal_(one.blocks[0].weight))
    assert f"{model.blocks[0].weight[1, 2]:.5f}" == f"{plain.blocks[0].weight[1, 2]:.5f}"
    with pytest.raises(drawbar.Error, match="cannot change its dtype"):
        model.bfloat16()


def test_a_second_optimizer_that_trains_the_ranks_apart_is_refused():
    model = seeded(Regression)
    engine = drawbar.initialize(model=model, optimizer=sgd(model.blocks.parameters()), config=config_for(2))[0]
    engine.backward(engine(**own_share(BATCHES[0])))
    step_alone(model.head)
    with pytest.raises(drawbar.Error, match=r'"head\.weight" differs between the ranks'):
        engine.step()


def test_a_loop_over_sharded_weights_holds_one_unit():
    _, model, engine = pair(3)
    torch._foreach_norm(list(model.parameters()))
    assert sum(engine._native.has_values(block.weight) for block in model.blocks) == 1


def test_a_sharded_weight_that_the_other_ranks_never_gather_is_an_error_and_training_goes_on():
    plain, model, engine = pair(3, **IMPATIENT)
    if dist.get_rank() == 0:
        with pytest.raises(drawbar.Error, match=r'"blocks\.1\.weight" is spread over the ranks'):
            model.blocks[1].weight.sum()
    dist.barrier()
    assert_close(train(engine, BATCHES), train_alone(plain, sgd(plain.parameters()), BATCHES))


def test_a_view_that_outlives_its_unit_is_an_error_and_no_number():
    _, model, engine = pair(3)
    kept = []
    model.blocks[2].register_forward_pre_hook(lambda block, _: kept.append(block.weight.t()))
    engine(**BATCHES[0])
    with pytest.raises(RuntimeError, match=r'"blocks\.2\.weight" is sharded'):
        kept[0].sum()


# Different paths.


def test_ranks_on_different_paths_can_meet_in_a_collective_of_their_own():
    class Branching(Regression):
        def forward(self, x, y, depth):
            for block in self.blocks[:depth]:
                x = block(x).tanh()
            return (self.head(x) - y).square().mean()

    plain, _, engine = pair(3, Branching)
    optimizer, ranks = sgd(plain.parameters()), dist.get_world_size()
    for step in range(8):
        # The first steps teach the ranks an order, which the later ones leave.
        depths = [3 if step < 4 else (rank + step) % 4 for rank in range(ranks)]
        optimizer.zero_grad()
        expected = sum(plain(**BATCHES[0], depth=depth) for depth in depths) / ranks
        expected.backward()
        optimizer.step()
        loss = engine(**BATCHES[0], depth=depths[dist.get_rank()])
        dist.all_reduce(total := loss.detach().clone())
        assert_close(total / ranks, expected.detach())
        engine.backward(loss)
        engine.step()
    assert_same_weights(engine, plain)


# Optimizers.


@pytest.mark.parametrize(
    "make",
    [
        lambda p: torch.optim.AdamW(p, 0.01, eps=0.1),
        lambda p: torch.optim.Adagrad(p, 0.05, initial_accumulator_value=0.1),
        lambda p: torch.optim.Adafactor(p, 0.02),
        lambda p: torch.optim.Adamax(p, 0.01, eps=0.1),
    ],
)
def test_the_optimizers_state_moves_between_pytorch_and_the_engine(make):
    reference, model = seeded(Regression), seeded(Regression)
    batches = regression_batches(6)
    train_alone(reference, make(reference.parameters()), batches)

    optimizer = make(model.parameters())
    train_alone(model, optimizer, batches[:2])
    engine = start(model, 3, make)
    engine.optimizer.load_state_dict(optimizer.state_dict())
    train(engine, batches[2:4])
    last = copy.deepcopy(model)
    optimizer = make(last.parameters())
    optimizer.load_state_dict(engine.optimizer.state_dict())
    train_alone(last, optimizer, batches[4:])
    assert_close(last.state_dict(), reference.state_dict())


def test_a_second_engine_takes_over_the_optimizers_state():
    plain, model, first = pair(3)
    train_alone(plain, sgd(plain.parameters()), BATCHES)
    train(first, BATCHES[:2])
    second = drawbar.initialize(model=model, optimizer=first.basic_optimizer, config=config_for(2))[0]
    del first
    gc.collect()
    train(second, BATCHES[2:])
    assert_same_weights(second, plain)


def test_step_hooks_run_once_round_each_update():
    _, _, engine = pair(2, **accumulating(2))
    seen = []
    engine.optimizer.register_step_pre_hook(lambda *_: seen.append(("pre", engine.global_steps)))
    engine.optimizer.register_step_post_hook(lambda *_: seen.append(("post", engine.global_steps)))
    train(engine, BATCHES)
    assert seen == [("pre", 0), ("post", 1), ("pre", 1), ("post", 2)]


def test_state_that_has_ended_with_its_engine_is_an_error_until_it_is_cleared():
    _, model, engine = pair(2)
    train(engine, BATCHES[:1])
    optimizer = engine.basic_optimizer
    del engine
    gc.collect()
    engine = drawbar.initialize(model=model, optimizer=optimizer, config=config_for(2))[0]
    with pytest.raises(drawbar.Error, match="ended with an earlier engine"):
        train(engine, BATCHES[:1])
    optimizer.state.clear()
    engine.step()
    assert engine.was_step_applied()


@pytest.mark.parametrize("was_spread", [True, False])
def test_a_checkpoint_loads_whether_or_not_its_optimizer_was_spread(was_spread, shared_folder):
    def make(parameters, is_spread):
        optimizer = torch.optim.RMSprop(parameters, 0.01, eps=0.1, momentum=0.5)
        optimizer.couples_tensors = not is_spread
        return optimizer

    plain, _, first = pair(2, make_optimizer=lambda parameters: make(parameters, was_spread))
    train(first, BATCHES[:2])
    first.save_checkpoint(shared_folder)
    second = start(Regression(), 3, lambda parameters: make(parameters, not was_spread))
    second.load_checkpoint(shared_folder)
    assert_close(train(second, BATCHES[2:]), train_alone(plain, make(plain.parameters(), True), BATCHES)[2:], 1e-6)


@pytest.mark.parametrize("stage", STAGES)
def test_the_configs_optimizer_takes_a_new_layer_and_an_unfrozen_one(stage):
    plain, model = seeded(Regression), seeded(Regression)
    for one in plain, model:
        one.blocks[0].requires_grad_(False)
    config = config_for(stage, optimizer=SGD)
    engine, optimizer, *_ = drawbar.initialize(model=model, config=config)
    reference = sgd(plain.parameters())
    assert_close(train(engine, BATCHES[:2]), train_alone(plain, reference, BATCHES[:2]))
    for one, its_optimizer in (plain, reference), (model, optimizer):
        one.blocks[0].requires_grad_(True)
        one.blocks.append(seeded(lambda: nn.Linear(7, 7)))
        its_optimizer.add_param_group({"params": one.blocks[-1].parameters(), "lr": 0.2})
    assert_close(train(engine, BATCHES[2:]), train_alone(plain, reference, BATCHES[2:]))
    assert_same_weights(engine, plain)


def test_a_checkpoint_from_before_a_layer_was_unfrozen_resumes_with_it_unfrozen(shared_folder):
    plain, model = seeded(Regression), seeded(Regression)
    reference = sgd(plain.parameters())
    for one in plain, model:
        one.blocks[0].requires_grad_(False)
    first = start(model, 3)
    train(first, BATCHES[:2])
    first.save_checkpoint(shared_folder)
    train_alone(plain, reference, BATCHES[:2])
    second = start(seeded(Regression, 7), 2)
    second.load_checkpoint(shared_folder)
    assert_close(train(second, BATCHES[2:]), train_alone(plain.requires_grad_(True), reference, BATCHES[2:]))


# Failures.


def test_one_rank_may_repeat_a_backward_that_failed_at_its_start():
    def run_out_of_memory(_):
        raise torch.OutOfMemoryError

    plain, _, engine = pair(2, **accumulating(2))
    for number, batch in enumerate(BATCHES[:2]):
        (plain(**batch) / 2).backward()
        if number == 1 and dist.get_rank() == 0:
            loss = engine(**own_share(batch))
            loss.register_hook(run_out_of_memory)
            with pytest.raises(torch.OutOfMemoryError):
                engine.backward(loss)
        engine.backward(engine(**own_share(batch)))
        engine.step()
    step_alone(plain)
    assert_same_weights(engine, plain, 1e-6)


def test_after_half_an_update_only_a_load_lets_the_engine_go_on(shared_folder):
    class Failing(torch.optim.SGD):
        couples_tensors, fails = False, False

        def step(self):
            super().step()
            if self.fails:
                raise MemoryError

    plain, _, engine = pair(0, make_optimizer=lambda parameters: Failing(parameters, **SGD["params"]))
    engine.save_checkpoint(shared_folder)
    engine.optimizer.fails = True
    with pytest.raises(MemoryError):
        train(engine, BATCHES)
    engine.optimizer.fails = False
    for call in lambda: train(engine, BATCHES), lambda: engine.save_checkpoint(shared_folder):
        with pytest.raises(drawbar.Error, match="failed halfway"):
            call()
    engine.load_checkpoint(shared_folder)
    assert_close(train(engine, BATCHES), train_alone(plain, sgd(plain.parameters()), BATCHES))


@pytest.mark.parametrize("stage", STAGES)
def test_an_exception_leaves_the_training_weights_in_the_model(stage):
    config = config_for(stage, optimizer={"type": "ScheduleFreeAdamW", "params": {"lr": 0.05}})
    engine = drawbar.initialize(model=seeded(Regression), config=config)[0]
    train(engine, BATCHES)
    before = engine(**BATCHES[0]).item()
    with pytest.raises(KeyError), engine.evaluation_weights():
        assert engine(**BATCHES[0]).item() != before
        raise KeyError
    assert engine(**BATCHES[0]).item() == before


def test_the_first_skipped_step_is_reported_and_the_rest_are_counted(messages):
    _, _, engine = pair(2)
    for _ in range(11):
        engine.backward(engine(**own_share(BATCHES[0])) * float("nan"))
        engine.step()
    lines = [record.getMessage() for record in messages.records if "skipped" in record.getMessage()]
    if dist.get_rank() == 0:
        assert len(lines) == 2 and "step 1 is skipped" in lines[0] and "10 steps have been skipped" in lines[1]
