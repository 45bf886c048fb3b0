"""drawbar.initialize and deepspeed.initialize are one function, with one loader, one config and no hidden casts."""

import copy
import itertools
import subprocess

import pytest
import torch
import torch.distributed as dist
from support import (
    BATCH,
    SGD,
    Regression,
    assert_close,
    assert_same_weights,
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

import drawbar

drawbar.as_deepspeed()

import deepspeed

BF16 = {"bf16": {"enabled": True}}


def from_all_ranks(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def test_deepspeeds_names_are_drawbars_own_objects():
    assert deepspeed.initialize is drawbar.initialize
    assert deepspeed.DeepSpeedEngine is drawbar.Engine
    assert deepspeed.zero.Init is drawbar.zero.Init
    assert deepspeed.zero.GatheredParameters is drawbar.GatheredParameters
    assert deepspeed.runtime.dataloader.DeepSpeedDataLoader is drawbar.Loader


@pytest.mark.parametrize("stage", [0, 3])
def test_without_a_precision_key_a_bf16_model_stays_bf16(stage):
    engine = start(seeded(Regression).bfloat16(), stage)
    train(engine, regression_batches())
    assert {p.dtype for p in engine.parameters()} == {torch.bfloat16}


@pytest.mark.parametrize("stage", [0, 2, 3])
def test_an_fp32_head_on_a_bf16_body_trains_in_fp32_and_sees_exact_targets(stage):
    class Mixed(Regression):
        def __init__(self):
            super().__init__()
            self.blocks.bfloat16().requires_grad_(False)
            self.packed = nn.Parameter(torch.randn(4).to(torch.float8_e4m3fn), requires_grad=False)

    class Reference(Mixed):
        def features(self, x):
            return super().features(x.bfloat16()).float()

    reference = seeded(Reference)
    train_alone(reference, sgd(reference.head.parameters()), regression_batches())
    engine = start(seeded(Mixed), stage, fused_layers=False, **BF16)
    train(engine, regression_batches())
    assert engine.head.weight.dtype == torch.float32
    assert_close(engine.head.weight, reference.head.weight, 1e-5)
    assert engine.packed.view(torch.uint8).equal(reference.packed.view(torch.uint8))


def test_an_fp32_norm_among_bf16_layers_gives_what_it_gives_in_pytorch():
    model = nn.Sequential(nn.Linear(7, 7).bfloat16(), nn.LayerNorm(7))
    engine = start(model, 2, fused_layers=False, **BF16)
    x = regression_batches()[0]["x"].bfloat16()
    expected = nn.functional.layer_norm(model[0](x), (7,), model[1].weight, model[1].bias)
    torch.testing.assert_close(engine(x), expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("make", "call"),
    [
        (lambda: nn.BatchNorm1d(7), lambda layer, x: layer(x)),
        (lambda: nn.PReLU(), lambda layer, x: layer(x)),
        (lambda: nn.LSTM(7, 7), lambda layer, x: layer(x, (x[:1], x[:1]))[0]),
        (lambda: nn.MultiheadAttention(7, 1), lambda layer, x: layer(query=x, key=x, value=x)[0]),
    ],
)
def test_torchs_bf16_layers_take_fp32_inputs(make, call):
    model, x = seeded(make).bfloat16(), regression_batches()[0]["x"]
    expected = call(copy.deepcopy(model), x.bfloat16())
    assert_close(call(start(model, 0, **BF16), x), expected, 0.02)


@pytest.mark.parametrize("word", ["false", "False", 0])
def test_a_flag_means_the_same_as_text_or_as_a_number(word):
    keys = {"managed_gradient_accumulation": word, "fused_layers": word, "curriculum_learning": {"enabled": word}}
    engine = start(Regression(), 1, gradient_accumulation_steps=2, **keys)
    train(engine, regression_batches())
    assert (engine.global_steps, engine._fused, engine.curriculum_enabled_legacy()) == (4, None, False)


@pytest.mark.parametrize(
    "keys",
    [
        '"optimizer": {"type": "RMSprop"}, "scheduler": {"type": "ExponentialLR", "params": {"gamma": 0.5}}',
        '"optimizer": {"type": "SGD", "params": {"lr": 0.1, "maximize": true}}, "steps_per_print": Infinity',
        '"optimizer": {"type": "SGD"}, "managed_gradient_accumulation": false',
        '"optimizer": {"type": "SGD"}, "checkpoint": {"tag_validation": "Fail"}',
        '"optimizer": {"type": "OneBitAdam"}',
        '"optimizer": {"type": "SGD"}, "bf16": {"enabled": true}, "torch_autocast": {"enabled": true, "dtype": "fp16"}',
        '"optimizer": {"type": "SGD"}, "zero_optimization": {"leaf_module": {"classes": 3}}',
    ],
)
def test_check_takes_exactly_the_configs_that_run(keys, tmp_path):
    (file := tmp_path / "config.json").write_text(f'{{"train_batch_size": {BATCH}, {keys}}}')
    command = [drawbar.__path__[0] + "/bin/drawbar", "check", file, "--ranks", str(dist.get_world_size())]
    checked = subprocess.run(command, capture_output=True, text=True, env={})
    try:
        train(drawbar.initialize(model=Regression(), config=file)[0], regression_batches(1))
    except drawbar.InputError as error:
        assert checked.returncode == 2
        assert str(error) in checked.stderr
    else:
        assert checked.returncode == 0
        assert "no effect" not in checked.stderr


def test_only_the_innermost_switch_of_a_curriculum_counts():
    metric = {"difficulty_type": "value", "clustering_type": "single_cluster", "min_difficulty": 2, "max_difficulty": 8}
    metric |= {"schedule_type": "fixed_linear", "schedule_config": {"total_curriculum_step": 6, "difficulty_step": 1}}
    sampling = {"curriculum_learning": {"enabled": True, "curriculum_metrics": {"seqlen": metric}}}
    config = config_for(0, optimizer=SGD, data_efficiency={"data_sampling": sampling})
    engine, _, loader, _ = drawbar.initialize(model=Regression(), config=config, training_data=range(12))
    engine.set_data_post_process_func(lambda _, state: (state["seqlen"], state["current_difficulties"]))
    assert next(iter(loader)) == (3, {"seqlen": 3})


@pytest.mark.parametrize(
    ("done", "skipped"),
    [(1, 0), (1, 1), (2, 2), (4, 0), (4, 4), (5, 0), (5, 5), (7, 0), (7, 2), (7, 7), (10, 5), (12, 12)],
)
def test_a_resume_goes_on_in_place_whether_or_not_the_loop_skips_what_it_has_done(done, skipped, shared_folder):
    def started():
        samples = list(torch.arange(5.0 * BATCH - 2)[:, None])
        engine, _, loader, _ = drawbar.initialize(
            model=nn.Linear(1, 1), config=config_for(1, optimizer=SGD), training_data=samples
        )
        return engine, deepspeed.utils.RepeatingLoader(loader)

    def run(engine, batches, steps):
        seen = []
        for batch in itertools.islice(batches, steps):
            engine.backward(engine(batch).mean())
            engine.step()
            seen.append(batch.flatten().tolist())
        return seen

    engine, batches = started()
    run(engine, batches, done)
    engine.save_checkpoint(shared_folder)
    resumed, resumed_batches = started()
    resumed.load_checkpoint(shared_folder)
    rest = itertools.islice(resumed_batches, skipped, None)
    assert run(resumed, rest, 6) == run(engine, batches, 6)


def test_every_epoch_has_the_loaders_length_and_all_samples_also_after_a_look_at_a_batch():
    loader = start(Regression(), 0).deepspeed_io(range(BATCH + 1))
    next(iter(loader))
    for _ in range(3):
        batches = [batch.tolist() for batch in loader]
        assert len(batches) == len(loader) == 2
        assert {sample for own in from_all_ranks(batches) for batch in own for sample in batch} == set(range(BATCH + 1))


def test_a_resume_with_another_batch_stays_in_its_epoch(shared_folder):
    engine = start(Regression(), 0)
    loader = engine.deepspeed_io(range(13))
    for _ in range(4):
        list(loader)
    engine.save_checkpoint(shared_folder)
    later = start(Regression(), 0, train_batch_size=2 * BATCH)
    later.load_checkpoint(shared_folder)
    assert later.deepspeed_io(range(13)).data_sampler.native.place() == (4, 0)


@pytest.mark.parametrize("stage", [0, 3])
@pytest.mark.parametrize(("samples", "size"), [(3, 2), (7, 1), (13, 2)])
def test_the_evaluation_loader_gives_each_sample_once(stage, samples, size):
    batches = list(start(Regression(), stage).deepspeed_io(range(samples), size, route="eval"))
    everyone = from_all_ranks([batch.tolist() for batch in batches])
    assert sorted(sample for own in everyone for batch in own for sample in batch) == list(range(samples))
    assert stage == 0 or len(set(map(len, everyone))) == 1


def test_two_datasets_of_one_length_have_their_own_places():
    engine = start(Regression(), 0)
    first, second = (engine.deepspeed_io(range(start, start + 12), shuffle=False) for start in (0, 100))
    assert [(b - a).tolist() for a, b in zip(first, second, strict=True)] == [[100] * (BATCH // 3)] * 2


@pytest.mark.parametrize("stage", [0, 1, 2])
def test_zero_grad_before_each_micro_batch_still_accumulates(stage):
    reference = seeded(Regression)
    train_alone(reference, sgd(reference.parameters()), regression_batches())
    engine = start(seeded(Regression), stage, gradient_accumulation_steps=2)
    for batch, half in itertools.product(regression_batches(), (0, 1)):
        engine.zero_grad()
        engine.backward(engine(**own_share({key: value.chunk(2)[half] for key, value in batch.items()})))
        engine.step()
    assert_same_weights(engine, reference)


def test_the_optimizers_step_does_nothing_after_zero_grad():
    engine = start(seeded(Regression), 1)
    engine.backward(engine(**own_share(regression_batches()[0])))
    engine.optimizer.zero_grad()
    engine.optimizer.step()
    assert engine.global_steps == 0


def test_a_model_of_zero_init_can_be_cast_and_copied_but_not_read():
    reference = seeded(Regression).bfloat16()
    with drawbar.zero.Init():
        model = seeded(Regression)
    twin = copy.deepcopy(model.bfloat16())
    assert {name: value.shape for name, value in twin.state_dict().items()} == {
        name: value.shape for name, value in reference.state_dict().items()
    }
    assert torch.equal(model.head.weight, twin.head.weight)
    assert not torch.equal(model.blocks[0].weight, model.blocks[1].weight)
    for use in torch.sum, lambda p: p.data[0].tolist(), lambda p: p.data.copy_(torch.ones(1, 7)):
        with pytest.raises(drawbar.Error, match="GatheredParameters"):
            use(model.head.weight)
    assert_same_weights(start(twin, 3), reference, 0)


@pytest.mark.parametrize("tag", ["best", "a/b", "latest", "../outside", " best", "000001-step-1", "x.part"])
def test_any_tag_is_saved_within_the_run_and_replaces_only_its_own_checkpoint(tag, shared_folder):
    engine = start(seeded(Regression), 2)
    first = engine.save_checkpoint(shared_folder / "run", tag)
    if dist.get_rank() == 0:
        open(f"{first}/notes.txt", "w").close()
    train(engine, regression_batches(1))
    engine.save_checkpoint(shared_folder / "run", tag)
    for arguments in (), (tag,):
        later = start(Regression(), 2)
        later.load_checkpoint(shared_folder / "run", *arguments)
        assert later.global_steps == 1
    assert [path.name for path in shared_folder.iterdir()] == ["run"]
    assert [len(list(shared_folder.rglob(name))) for name in ("manifest.json", "notes.txt")] == [1, 1]


def test_a_crash_while_a_tag_is_replaced_loses_nothing(shared_folder):
    engine = start(seeded(Regression), 2)
    engine.save_checkpoint(shared_folder, "best", {"is_first": True})
    if dist.get_rank() == 0:
        (shared_folder / "best").rename(shared_folder / "best.replaced.part")
        (shared_folder / "best.part").mkdir()
        (shared_folder / "best.part/rank-7.safetensors").touch()
    assert engine.load_checkpoint(shared_folder)[1] == {"is_first": True}
    engine.save_checkpoint(shared_folder, "best")
    assert {path.name for path in shared_folder.iterdir()} == {"best", "latest", "zero_to_fp32.py"}
    assert not (shared_folder / "best/rank-7.safetensors").exists()


def test_the_optimizers_state_counts_each_parameters_own_steps():
    engine = start(seeded(Regression), 2)
    train(engine, regression_batches(2))
    engine.head.requires_grad_(False)
    train(engine, regression_batches(1))
    assert [engine.optimizer.state[p]["step"] for p in (engine.blocks[0].bias, engine.head.bias)] == [3, 2]


def test_with_sanity_checks_a_change_on_one_rank_needs_a_modifier_rank():
    engine = start(seeded(Regression), 3, zero_optimization={"stage": 3, "enable_sanity_checks": True})

    def change(**options):
        with drawbar.GatheredParameters(engine.head.bias, **options), torch.no_grad():
            if dist.get_rank() == 0:
                engine.head.bias.add_(1)

    change(modifier_rank=0)
    with pytest.raises(drawbar.InputError, match="needs a `modifier_rank`"):
        change()
