"""Hand-written DeepSpeed scripts, on the stand-in, give one PyTorch process's results."""

import copy
import gc
import io
import math
import weakref

import pytest
import torch
import torch.distributed as dist
from support import (
    BATCH,
    Regression,
    assert_close,
    assert_same_weights,
    config_for,
    own_share,
    regression_batches,
    seeded,
    sgd,
    train,
    train_alone,
)
from torch import nn

import drawbar

drawbar.as_deepspeed()

import deepspeed
from deepspeed import utils, zero
from deepspeed.moe.layer import MoE
from deepspeed.moe.utils import split_params_into_different_moe_groups_for_optimizer
from deepspeed.ops.adam import DeepSpeedCPUAdam, FusedAdam
from deepspeed.runtime import lr_schedules
from deepspeed.runtime.data_pipeline.curriculum_scheduler import CurriculumScheduler
from deepspeed.utils import zero_to_fp32

ALL_STAGES = (0, 1, 2, 3)
ADAMW = {"type": "AdamW", "params": {"lr": 0.01, "weight_decay": 0.1}}


def start(model, stage, make_optimizer=sgd, **more):
    optimizer = make_optimizer and make_optimizer(model.parameters())
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config_for(stage, **more))[0]


def adamw(parameters):
    return torch.optim.AdamW(parameters, **ADAMW["params"])


def trained_alone(make_optimizer=sgd, steps=4):
    reference = seeded(Regression)
    return reference, train_alone(reference, make_optimizer(reference.parameters()), regression_batches(steps))


def halves(batch):
    return [{key: value.chunk(2)[half] for key, value in batch.items()} for half in (0, 1)]


class Built(Regression):
    """Its constructor copies a child, and then writes to all its children."""

    def __init__(self):
        super().__init__(depth=2)
        self.blocks.append(copy.deepcopy(self.blocks[0]))
        self.extra = nn.Parameter(torch.randn(5))
        for block in self.blocks:
            nn.init.normal_(block.weight, std=0.4)
            block.bias.data.mul_(2)


@pytest.mark.parametrize("most_whole_bytes", [0, 1 << 20])
def test_zero_init_shares_out_the_first_ranks_values(most_whole_bytes, monkeypatch):
    monkeypatch.setattr("drawbar._zero.init.MOST_WHOLE_BYTES", most_whole_bytes)
    with zero.Init(config_dict_or_path=config_for(3, train_batch_size="auto")):
        model = seeded(Built, dist.get_rank())
        assert ("ds_tensor" in vars(model.head.weight)) == (most_whole_bytes == 0)
    weight = model.blocks[2].weight
    assert (weight.shape, weight.ds_numel, weight.ds_shape) == ((7, 7), 49, (7, 7))
    assert weight.ds_tensor.numel() == math.ceil(49 / dist.get_world_size())
    assert all(
        isinstance(p, nn.Parameter) and p.ds_status == zero.ZeroParamStatus.NOT_AVAILABLE for p in model.parameters()
    )

    reference = seeded(Built)
    last = dist.get_world_size() - 1
    with zero.GatheredParameters({weight, model.head.bias}, modifier_rank=last):
        assert_close(weight, reference.blocks[2].weight, 0)
        model.head.bias.data.fill_(dist.get_rank())
    reference.head.bias.data.fill_(last)
    engine = start(model, 3)
    assert_close(
        train(engine, regression_batches()), train_alone(reference, sgd(reference.parameters()), regression_batches())
    )
    assert_same_weights(engine, reference)
    assert weight.ds_status == zero.ZeroParamStatus.NOT_AVAILABLE
    with zero.GatheredParameters(weight):
        assert weight.ds_status == zero.ZeroParamStatus.AVAILABLE


@pytest.mark.parametrize("stage", ALL_STAGES)
@pytest.mark.parametrize("precision", [{}, {"fp16": {"enabled": True, "loss_scale": 64}}])
def test_a_loop_may_call_the_losss_own_backward(stage, precision):
    reference, _ = trained_alone()
    engine = start(seeded(Regression), stage, gradient_accumulation_steps=2, **precision)
    for batch in regression_batches():
        for half in halves(batch):
            inputs = {key: value.to(engine.get_data_types()[0]) for key, value in own_share(half).items()}
            engine.scale(engine(**inputs)).backward()
            engine.step()
    assert engine.global_steps == 4
    assert_same_weights(engine, reference, 5e-3 if precision else 1e-4)


def test_an_unscaled_backward_is_refused_in_fp16():
    engine = start(Regression(), 2, fp16={"enabled": True})
    loss = engine(**{key: value.half() for key, value in regression_batches()[0].items()})
    with pytest.raises(drawbar.Error, match="has not been scaled"):
        loss.backward()


def test_without_managed_accumulation_every_step_updates():
    engine = start(seeded(Regression), 1, gradient_accumulation_steps=2, managed_gradient_accumulation=False)
    for batch in regression_batches():
        for half in halves(batch):
            engine.backward(engine(**own_share(half)))
        engine.step()
    assert_same_weights(engine, trained_alone()[0])


def test_at_stage_0_the_step_uses_what_is_in_grad():
    def edit(model):
        assert nn.utils.clip_grad_norm_(model.parameters(), 0.1) > 0.2
        model.head.bias.grad = model.head.bias.grad + 1

    reference = seeded(Regression)
    optimizer = sgd(reference.parameters())
    engine = start(seeded(Regression), 0)
    for batch in regression_batches():
        optimizer.zero_grad()
        reference(**batch).backward()
        engine.backward(engine(**own_share(batch)))
        assert_close(engine.head.weight.grad, reference.head.weight.grad)
        edit(reference), edit(engine)
        optimizer.step(), engine.step()
        assert engine.head.weight.grad is None
    assert_same_weights(engine, reference)


@pytest.mark.parametrize("stage", [0, 1])
def test_zero_grad_and_no_sync(stage):
    reference, _ = trained_alone()
    engine = start(seeded(Regression), stage)
    for batch in regression_batches():
        with engine.no_sync():
            engine.backward(engine(**own_share(batch)) * 100)
        engine.zero_grad()
        first, second = halves(batch)
        with engine.no_sync():
            engine.backward(engine(**own_share(first)) / 2)
            with pytest.raises(AssertionError, match="within no_sync"):
                engine.step()
        engine.backward(engine(**own_share(second)) / 2)
        engine.step()
    assert_same_weights(engine, reference)


@pytest.mark.parametrize("stage", ALL_STAGES)
@pytest.mark.parametrize("make_optimizer", [adamw, lambda tensors: torch.optim.NAdam(tensors, 0.01)])
def test_safe_set(stage, make_optimizer):
    values = seeded(lambda: torch.rand(3, 7, 7), 5)
    reference = seeded(Regression)
    optimizer = make_optimizer(reference.parameters())
    engine = start(seeded(Regression), stage, make_optimizer)
    first, second = regression_batches(2)
    train_alone(reference, optimizer, [first]), train(engine, [first])
    own, theirs = engine.blocks[1].weight, reference.blocks[1].weight

    utils.safe_set_full_fp32_param(own, values[0])
    utils.safe_set_full_optimizer_state(own, values[1], "exp_avg")
    utils.safe_set_local_optimizer_state(own, 2 * utils.safe_get_local_optimizer_state(own, "exp_avg"), "exp_avg")
    assert utils.safe_get_full_grad(own) is None
    engine.backward(engine(**own_share(second)))
    utils.safe_set_full_grad(own, values[2])
    engine.step()

    theirs.data.copy_(values[0])
    optimizer.state[theirs]["exp_avg"].copy_(2 * values[1])
    optimizer.zero_grad()
    reference(**second).backward()
    theirs.grad.copy_(values[2])
    optimizer.step()
    assert_same_weights(engine, reference)


@pytest.mark.parametrize("stage", [0, 3])
def test_a_master_keeps_the_bits_that_bf16_lacks(stage):
    engine = start(seeded(Regression), stage, bf16={"enabled": True})
    values = seeded(lambda: torch.rand(7, 7))
    utils.safe_set_full_fp32_param(engine.blocks[1].weight, values)
    assert_close(utils.safe_get_full_fp32_param(engine.blocks[1].weight), values, 0)
    with zero.GatheredParameters(engine.blocks[1].weight):
        assert engine.blocks[1].weight.equal(values.bfloat16())


@pytest.mark.parametrize(
    ("ours", "theirs"),
    [
        (lambda p: FusedAdam(p, 0.01, weight_decay=0.1), adamw),
        (
            lambda p: DeepSpeedCPUAdam(p, 0.01, weight_decay=0.1, adamw_mode=False),
            lambda p: torch.optim.Adam(p, 0.01, weight_decay=0.1),
        ),
    ],
)
def test_the_adam_classes_become_the_plugin(ours, theirs):
    engine = start(seeded(Regression), 2, ours)
    assert_close(train(engine, regression_batches()), trained_alone(theirs)[1])
    assert engine._foreign is None


def test_the_lamb_class_is_the_configs_lamb():
    by_class = start(seeded(Regression), 2, lambda p: deepspeed.ops.lamb.FusedLamb(p, 0.05, max_coeff=0.3))
    by_name = start(seeded(Regression), 2, None, optimizer={"type": "Lamb", "params": {"lr": 0.05, "max_coeff": 0.3}})
    assert train(by_class, regression_batches()) == train(by_name, regression_batches())


def test_the_config_may_name_torchs_own_classes():
    blocks = {"optimizer": {"type": "RMSprop"}, "scheduler": {"type": "ExponentialLR", "params": {"gamma": 0.5}}}
    reference = seeded(Regression)
    optimizer = torch.optim.RMSprop(reference.parameters())
    expected = train_alone(
        reference, optimizer, regression_batches(), torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
    )
    assert_close(train(start(seeded(Regression), 2, None, **blocks), regression_batches()), expected)


def test_schedules_follow_their_formulas():
    optimizer = torch.optim.Adam([{"params": [nn.Parameter(torch.ones(1))]} for _ in range(2)])
    schedule = lr_schedules.WarmupDecayLR(optimizer, 8, 0, [0.4, 0.8], 4, "linear")
    for share in 0, 0, 0.25, 0.5, 0.75, 1, 0.75, 0.5, 0.25, 0:
        assert [group["lr"] for group in optimizer.param_groups] == pytest.approx([0.4 * share, 0.8 * share])
        schedule.step()
    cycle = copy.deepcopy(lr_schedules.OneCycle(optimizer, 0.1, 0.5, cycle_first_step_size=4))
    cycle.step(1)
    assert cycle.get_last_lr() == pytest.approx([0.3, 0.3])
    assert cycle.optimizer.param_groups[0]["betas"] == pytest.approx((0.85, 0.99))

    linear = {"schedule_type": "fixed_linear", "schedule_config": {"total_curriculum_step": 4, "difficulty_step": 8}}
    curriculum = CurriculumScheduler({"min_difficulty": 8, "max_difficulty": 40, **linear})
    assert [curriculum.update_difficulty(step) for step in range(1, 6)] == [16, 24, 32, 40, 40]


def test_the_loader_deals_as_a_distributed_sampler_and_resumes_its_epoch(shared_folder):
    def started():
        return deepspeed.initialize(model=Regression(), training_data=range(24), config=config_for(1, optimizer=ADAMW))

    engine, _, loader, _ = started()
    sampler = torch.utils.data.DistributedSampler(range(24))
    for epoch in 0, 1:
        sampler.set_epoch(epoch)
        engine.save_checkpoint(shared_folder)
        assert torch.cat(list(loader)).tolist() == list(sampler)
    engine, _, loader, _ = started()
    engine.load_checkpoint(shared_folder)
    assert torch.cat(list(loader)).tolist() == list(sampler)


@pytest.mark.parametrize("stage", [0, 3])
def test_checkpoints_have_deepspeeds_layout(stage, shared_folder):
    warmup = {"type": "WarmupLR", "params": {"warmup_min_lr": 0.002, "warmup_num_steps": 6, "warmup_type": "linear"}}
    blocks = {"optimizer": ADAMW, "scheduler": warmup}
    batches = regression_batches(5)
    engine = start(seeded(Regression), stage, None, **blocks)
    train(engine, batches[:3])
    engine.save_checkpoint(shared_folder, client_state={"note": 1})
    weights = {name: utils.safe_get_full_fp32_param(p) for name, p in engine.module.named_parameters()}
    expected = train(engine, batches[3:])
    engine.save_checkpoint(shared_folder, "other", save_latest=False)
    assert (shared_folder / "latest").read_text() == "global_step3"
    assert {path.name for path in shared_folder.iterdir()} == {"global_step3", "other", "latest", "zero_to_fp32.py"}

    engine.backward(engine(**own_share(batches[0])))  # the load gives this step up
    assert engine.load_checkpoint(shared_folder)[1] == {"note": 1}
    assert train(engine, batches[3:]) == expected

    assert_close(zero_to_fp32.get_fp32_state_dict_from_zero_checkpoint(shared_folder), weights, 0)
    folder = shared_folder / f"plain-{dist.get_rank()}"
    zero_to_fp32.convert_zero_checkpoint_to_fp32_state_dict(shared_folder, folder, 300)
    files = sorted(folder.glob("pytorch_model-*.bin"))
    assert len(files) > 1
    assert_close({name: value for file in files for name, value in torch.load(file).items()}, weights, 0)


def test_a_save_within_a_step_and_over_another_run(shared_folder):
    batches = regression_batches()
    start(seeded(Regression, 9), 2, adamw).save_checkpoint(shared_folder, "best")
    engine = start(seeded(Regression), 2, adamw, gradient_accumulation_steps=2)
    train(engine, [*halves(batches[0]), halves(batches[1])[0]])
    engine.save_checkpoint(shared_folder, "best")
    engine.load_checkpoint(shared_folder)
    train(engine, [half for batch in batches[1:] for half in halves(batch)])
    assert_same_weights(engine, trained_alone(adamw)[0])


def test_without_optimizer_states_adam_starts_anew(shared_folder):
    batches = regression_batches()
    engine = start(seeded(Regression), 2, adamw)
    train(engine, batches[:2])
    engine.save_checkpoint(shared_folder)
    engine.load_checkpoint(shared_folder, load_optimizer_states=False)
    reference = seeded(Regression)
    train_alone(reference, adamw(reference.parameters()), batches[:2])
    assert_close(train(engine, batches[2:]), train_alone(reference, adamw(reference.parameters()), batches[2:]))
    assert engine.global_steps == 4


def test_frozen_parameters_can_be_left_out(shared_folder):
    def started(frozen_value):
        model = seeded(Regression)
        model.blocks[0].requires_grad_(False).weight.fill_(frozen_value)
        return start(model, 3, adamw)

    engine = started(0.1)
    train(engine, regression_batches())
    engine.save_checkpoint(shared_folder, exclude_frozen_parameters=True)
    assert "blocks.0.weight" not in zero_to_fp32.get_fp32_state_dict_from_zero_checkpoint(shared_folder)
    later = started(0.2)
    with pytest.raises(drawbar.InputError, match=r'without frozen parameters, such as "blocks\.0\.weight"'):
        later.load_checkpoint(shared_folder)
    later.load_checkpoint(shared_folder, load_module_strict=False)
    assert later.head.weight.equal(engine.head.weight)
    with zero.GatheredParameters(later.blocks[0].weight):
        assert later.blocks[0].weight.eq(0.2).all()


def test_a_sharded_model_keeps_its_engine_until_both_go():
    reference, expected = trained_alone()
    model = seeded(Regression)
    engine = weakref.ref(start(model, 3))
    train(engine(), regression_batches())
    engine().destroy()
    gc.collect()
    batch = regression_batches()[0]
    assert_close(model(**batch), reference(**batch))
    assert model(**batch) != expected[0]
    del model
    gc.collect()
    assert engine() is None


def test_a_sharded_model_saves_its_weights_and_takes_new_parameters(shared_folder):
    model = seeded(Regression)
    engine = start(model, 3)
    sizes = {name: value.numel() for name, value in model.state_dict().items()}
    assert list(sizes) == list(Regression().state_dict())
    assert (sizes["blocks.0.weight"], sizes["head.weight"]) == (49, 7)
    file = io.BytesIO()
    torch.save(model.state_dict(), file)
    file.seek(0)
    torch.testing.assert_close(torch.load(file), seeded(Regression).state_dict(), rtol=0, atol=0)
    engine.save_checkpoint(shared_folder, client_state={"rank": dist.get_rank()})
    assert engine.load_checkpoint(shared_folder)[1] == {"rank": dist.get_rank()}
    model.head = copy.deepcopy(model.head)
    assert_close(train(start(model, 3), regression_batches()), trained_alone()[1])


def test_experts_train_alike_on_any_number_of_ranks():
    class Mixture(Regression):
        def __init__(self, ep_size):
            super().__init__()
            self.moe = MoE(7, nn.Linear(7, 7), 3, ep_size, drop_tokens=False)

        def features(self, x):
            return super().features(deepspeed.checkpointing.checkpoint(lambda x: [self.moe(x)[0]], x))

    losses = []
    for ep_size in 1, dist.get_world_size():
        model = seeded(lambda ep_size=ep_size: Mixture(ep_size))
        groups = split_params_into_different_moe_groups_for_optimizer({"params": model.parameters(), "name": "all"})
        engine = deepspeed.initialize(model=model, model_parameters=groups, config=config_for(2, optimizer=ADAMW))[0]
        assert [group.get("moe") for group in engine.optimizer.param_groups] == [None, True]
        assert len(engine.optimizer.param_groups[1]["params"]) == 2 * 3 // ep_size
        losses.append(train(engine, regression_batches()))
    assert_close(*losses)


@pytest.mark.parametrize("stage", [0, 2])
def test_an_optimizer_of_ones_own_gets_sparse_gradients(stage):
    class Sparse(torch.optim.SparseAdam):
        pass

    class Lookup(nn.Embedding):
        def forward(self, rows):
            return super().forward(rows).square().mean()

    batches = [{"rows": rows} for rows in seeded(lambda: torch.randint(20, (4, BATCH)))]
    reference = seeded(lambda: Lookup(20, 3, sparse=True))
    train_alone(reference, Sparse(reference.parameters(), 0.1), batches)
    engine = start(seeded(lambda: Lookup(20, 3, sparse=True)), stage, lambda tensors: Sparse(tensors, 0.1))
    train(engine, batches)
    assert_same_weights(engine, reference)


def test_unused_parameters_are_refused_on_request():
    engine = start(Built(), 2, zero_optimization={"stage": 2, "ignore_unused_parameters": False})
    with pytest.raises(AssertionError, match='"extra" got no gradient'):
        train(engine, regression_batches())


def test_what_drawbar_lacks_says_so():
    with pytest.raises(NotImplementedError, match="no pipeline parallelism"):
        type("Mine", (deepspeed.pipe.PipelineModule,), {})(layers=[], num_stages=2)
    with pytest.raises(NotImplementedError, match="no inference engine"):
        deepspeed.init_inference(Regression())
    with pytest.raises(ImportError, match=r"stand-in for DeepSpeed has no deepspeed\.ops\.transformer"):
        from deepspeed.ops import transformer  # noqa: F401
    with pytest.raises(drawbar.Error, match="no 1-bit"):
        deepspeed.initialize(
            model=Regression(), config={"train_batch_size": BATCH, "optimizer": {"type": "OneBitAdam"}}
        )
