"""Each parameter gets the options, the rate and the kind of update that the config and the program ask for."""

import pytest
import torch
import transformers as hf
from support import (
    BATCH,
    SGD,
    Regression,
    assert_same_weights,
    config_for,
    regression_batches,
    seeded,
    sgd,
    start,
    train,
    train_alone,
)
from torch.optim.lr_scheduler import OneCycleLR, StepLR

import drawbar

GROUPS = [{"names": "head.*", "params": {"lr": 0.02}}, {"names": ["*.bias"], "params": {"weight_decay": 0.9}}]


def halving(optimizer):
    return StepLR(optimizer, 1, 0.5)


@pytest.mark.parametrize("kind", [torch.optim.SGD, torch.optim.Adamax, "Adamax"])
def test_the_configs_groups_apply_to_an_optimizer_of_torchs(kind):
    reference, model = seeded(Regression), seeded(Regression)
    groups = [
        {"params": [block.weight for block in reference.blocks]},
        {"params": reference.head.parameters(), "lr": 0.02},
        {"params": [block.bias for block in reference.blocks], "weight_decay": 0.9},
    ]
    optimizer = (torch.optim.Adamax if kind == "Adamax" else kind)(groups, lr=0.05)
    train_alone(reference, optimizer, regression_batches(), halving(optimizer))

    block = {"type": "Adamax" if kind == "Adamax" else "SGD", "params": {"lr": 0.05}, "groups": GROUPS}
    own = None if kind == "Adamax" else kind(model.named_parameters(), lr=0.05)
    engine, *_ = drawbar.initialize(
        model=model, optimizer=own, lr_scheduler=halving, config=config_for(2, optimizer=block)
    )
    train(engine, regression_batches())
    assert_same_weights(engine, reference)


@pytest.mark.parametrize(
    ("group", "message"),
    [
        ({"names": "head.*", "type": "Lion"}, 'has a "type"'),
        ({"names": "head"}, "names no parameter"),
        ({"names": "head.*", "params": {"betas": [0, 0]}}, '"betas", which SGD does not have'),
        (GROUPS[0], "give `lr_scheduler` as a function"),
    ],
)
def test_a_group_that_cannot_apply_to_the_programs_optimizer_is_refused(group, message):
    model = Regression()
    optimizer, config = sgd(model.parameters()), config_for(0, optimizer=SGD | {"groups": [group]})
    with pytest.raises(drawbar.InputError, match=message):
        drawbar.initialize(model=model, optimizer=optimizer, lr_scheduler=halving(optimizer), config=config)


def test_a_pattern_that_fits_no_name_is_refused():
    with pytest.raises(drawbar.InputError, match="names no parameter"):
        drawbar.initialize(model=Regression(), config=config_for(0, optimizer=SGD | {"groups": [{"names": "head"}]}))


def test_a_groups_rate_that_the_scheduler_would_ignore_is_refused():
    def rates_with(peak):
        scheduler = {"type": "WarmupLR", "params": {"warmup_min_lr": peak, "warmup_max_lr": peak}}
        config = config_for(0, optimizer=SGD | {"groups": GROUPS[:1]}, scheduler=scheduler)
        return drawbar.initialize(model=Regression(), config=config)[0].get_lr()

    with pytest.raises(drawbar.InputError, match="give its rates as lists, with one for each of the 2 groups"):
        rates_with(0.05)
    assert rates_with([0.05, 0.02]) == [0.05, 0.02]


def test_a_scheduler_that_was_made_on_another_optimizer_drives_the_engines():
    reference, model = seeded(Regression), seeded(Regression)
    optimizer = sgd(reference.parameters())
    train_alone(reference, optimizer, regression_batches(), OneCycleLR(optimizer, 0.1, 8))
    scheduler = OneCycleLR(sgd(model.parameters()), 0.1, 8)
    engine, *_ = drawbar.initialize(model=model, lr_scheduler=scheduler, config=config_for(2, optimizer=SGD))
    train(engine, regression_batches())
    assert_same_weights(engine, reference)

    scheduler = halving(sgd(model.head.parameters()))
    with pytest.raises(drawbar.InputError, match="other groups than the engine's"):
        drawbar.initialize(model=model, lr_scheduler=scheduler, config=config_for(2, optimizer=SGD))


@pytest.mark.parametrize("stage", [0, 3])
def test_muon_gives_adamw_to_tables_of_any_name(stage):
    def gpt2():
        sizes = {"n_embd": 8, "n_head": 2, "n_layer": 1, "resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
        return hf.GPT2LMHeadModel(hf.GPT2Config(vocab_size=20, n_positions=6, **sizes))

    reference, ids = seeded(gpt2), torch.randint(20, (BATCH, 6))
    batches = [{"input_ids": ids, "labels": ids}]
    train_alone(reference, torch.optim.AdamW(reference.parameters(), 0.01, eps=1e-4, weight_decay=0), batches)
    muon = {"type": "Muon", "params": {"lr": 0.01, "eps": 1e-4}}
    engine = start(seeded(gpt2), stage, lambda _: None, optimizer=muon)
    train(engine, batches)
    for name, parameter in engine.module.named_parameters():
        is_adamw = drawbar.safe_get_full_fp32_param(parameter).allclose(reference.get_parameter(name), atol=1e-5)
        assert is_adamw == (parameter.dim() == 1 or name in ("transformer.wte.weight", "transformer.wpe.weight"))
