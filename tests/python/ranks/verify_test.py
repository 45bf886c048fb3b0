"""`drawbar verify` passes sound jobs, and names each fault that is planted in the engine."""

import functools
import itertools
import re

import pytest
import torch
import torch.distributed as dist
from optimizers import FOREIGN
from support import BATCH, SGD, STAGES, Regression, config_for, loss_of, own_share, regression_batches, seeded
from torch import nn
from torch.utils.checkpoint import checkpoint
from trainer_jobs import BATCHES, LLAMA, SAMPLES, arguments, auto_config, saved, sft_trainer
from verifying import verdict_of

import drawbar
from drawbar import safe_get_full_grad, safe_set_full_grad
from drawbar._optim.param_groups import LiveGroups
from drawbar._verify import verifier

drawbar.as_deepspeed()

import peft
import transformers as hf

ADAMW = {"type": "AdamW", "params": {"lr": 0.01, "weight_decay": 0.1}}
BF16 = {"bf16": {"enabled": True}}
DROPPING = hf.GPT2Config(vocab_size=37, n_positions=8, n_embd=16, n_layer=2, n_head=2, initializer_range=0.2)


def plain_step(engine, batch):
    engine.backward(loss_of(engine(**batch)))
    engine.step()


def verify(model, stage, batches=None, step=plain_step, share=own_share, prepare=lambda engine: None, own=None, **more):
    """Two micro-batches make a step."""
    config = config_for(stage, train_batch_size=2 * BATCH, gradient_accumulation_steps=2)
    config |= ({} if own else {"optimizer": SGD}) | more

    def job():
        engine = drawbar.initialize(model=model, optimizer=own and own(model.parameters()), config=config)[0]
        prepare(engine)
        for batch in 20 * (batches or regression_batches(5)):
            step(engine, share(batch))

    return verdict_of(job)


def assert_holds(verdict, *not_checked):
    assert verdict.holds and verdict.steps == 3, str(verdict)
    assert len(verdict.not_checked) == len(not_checked), str(verdict)
    assert all(part in what for part, what in zip(not_checked, verdict.not_checked, strict=True))


def language_model(config=LLAMA):
    return seeded(lambda: hf.AutoModelForCausalLM.from_config(config))


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("more", [{}, BF16, {"fp16": {"enabled": True, "initial_scale_power": 19, "hysteresis": 1}}])
def test_a_transformer_with_padding_clipping_and_checkpointing_passes(stage, more):
    keys = {"optimizer": ADAMW, "gradient_clipping": 0.5, "activation_checkpointing": {"enabled": True}}
    verdict = verify(language_model(), stage, BATCHES, **keys | more)
    assert_holds(verdict)
    assert more or not verdict.inexact_gradients
    assert 0 < verdict.largest_differences["gradients"] < (0.1 if more else 1e-4)


@pytest.mark.parametrize("more", [{}, BF16])
def test_dropout_tied_weights_and_lora_pass(more):
    model = language_model(DROPPING)
    model.gradient_checkpointing_enable()
    assert verify(model, 3, BATCHES, **more).holds
    lora = peft.LoraConfig(r=2, target_modules=["q_proj", "down_proj"], lora_dropout=0.1)
    assert verify(peft.get_peft_model(language_model(), lora), 3, BATCHES, **more).holds


def test_a_loss_outside_the_model_with_its_own_backward_and_clipping_passes():
    def step(engine, batch):
        logits = engine(batch["input_ids"], batch["attention_mask"]).logits
        nn.functional.cross_entropy(logits.flatten(0, 1), batch["labels"].flatten()).backward()
        if engine.is_gradient_accumulation_boundary():
            nn.utils.clip_grad_norm_(engine.parameters(), 0.1)
        engine.step()

    assert_holds(verify(language_model(), 2, BATCHES, step))


@pytest.mark.parametrize("stage", STAGES)
def test_a_loop_that_accumulates_by_itself_and_steps_the_optimizer_passes(stage):
    micro_batches = itertools.count(1)

    def step(engine, batch):
        engine(**batch).backward()
        if next(micro_batches) % 2 == 0:
            nn.utils.clip_grad_norm_(engine.parameters(), 0.1)
            engine.optimizer.step()
            engine.optimizer.zero_grad()

    assert_holds(verify(seeded(Regression), stage, step=step))


@pytest.mark.parametrize(
    ("factor", "message"), [(0, "NOT CHECKED.* every gradient was zero"), (torch.nan, "FAILED.*NaN")]
)
def test_a_job_without_a_gradient_to_compare_does_not_pass(factor, message):
    def step(engine, batch):
        engine.backward(engine(**batch) * factor)
        engine.step()

    assert re.match(message, str(verify(seeded(Regression), 2, step=step)))


class Normed(Regression):
    """Only rank 0 uses one layer, and no rank another. It keeps a result of its forward."""

    def __init__(self):
        super().__init__()
        self.norm, self.first_only, self.unused = nn.BatchNorm1d(7), nn.Linear(7, 7), nn.Linear(7, 7)

    def forward(self, x, y, is_first):
        self.last = self.norm(self.first_only(x) if is_first else x)
        return super().forward(self.last, y)


@pytest.mark.parametrize(
    "own", [torch.optim.AdamW, torch.optim.Adagrad, torch.optim.Adafactor, *(make for make, *_ in FOREIGN.values())]
)
def test_optimizers_buffers_and_unused_layers_pass(own):
    def share(batch):
        return own_share(batch) | {"is_first": dist.get_rank() == 0}

    assert_holds(verify(seeded(Normed), 3, share=share, own=own))


def test_a_resumed_run_passes(shared_folder):
    def resume(engine):
        for batch in regression_batches(4):
            engine._native.backward(engine.module(**batch), False, False)
            engine._native.step()
        drawbar.Engine.save_checkpoint(engine, shared_folder)
        engine.load_checkpoint(shared_folder)

    assert_holds(verify(seeded(Regression), 2, prepare=resume, optimizer=ADAMW))


def test_what_cannot_be_checked_is_said(monkeypatch):
    def with_penalty(engine, batch):
        engine.backward(engine(**batch) + engine.module.head.weight.square().sum())
        engine.step()

    def past_the_engine(engine, batch):
        engine.backward(engine.module(**batch))
        engine.step()

    assert_holds(verify(seeded(Regression), 0, optimizer={"type": "Lion"}), "the updates of the optimizer lion")
    assert_holds(verify(seeded(Regression), 0, step=with_penalty), '"head.weight", which the program uses outside')
    assert "call engine(...)" in str(verify(seeded(Regression), 0, step=past_the_engine))
    monkeypatch.setattr(verifier, "free_bytes", lambda: 1000)
    assert "needs 7.04e-06 GB" in str(verify(seeded(Regression), 0))


def test_trainer_and_trl_pass_and_end_before_their_first_save(shared_folder):
    saved(shared_folder, hf.AutoModelForCausalLM, LLAMA)
    args = arguments(shared_folder, auto_config(3), save_strategy="steps", save_steps=2)
    trainer = hf.Trainer(hf.AutoModelForCausalLM.from_pretrained(shared_folder / "base"), args, train_dataset=SAMPLES)
    verdict = verdict_of(trainer.train)
    assert verdict.holds and verdict.steps == 2 and "about to save" in str(verdict), str(verdict)
    assert not list(shared_folder.glob("out/*"))
    assert_holds(verdict_of(sft_trainer(shared_folder, 3).train))


# Each of these plants a fault below the verifier, and gives the options for `verify`.


def after_last_backward(monkeypatch, change):
    def backward(engine, *args, sound=drawbar.Engine.backward):
        loss = sound(engine, *args)
        for name, parameter in engine.module.named_parameters() if engine.is_gradient_accumulation_boundary() else ():
            safe_set_full_grad(parameter, change(name, safe_get_full_grad(parameter)))
        return loss

    monkeypatch.setattr(drawbar.Engine, "backward", backward)


def after_update(monkeypatch, change):
    def end_micro_batch(engine, sound=drawbar.Engine._end_micro_batch):
        sound(engine)
        if engine.was_step_applied():
            change(engine)

    monkeypatch.setattr(drawbar.Engine, "_end_micro_batch", end_micro_batch)


def undivided_micro_batches(monkeypatch):
    sound = drawbar.Engine.backward
    monkeypatch.setattr(drawbar.Engine, "backward", lambda engine, loss, *_: sound(engine, loss, False, False))


def summed_ranks(monkeypatch):
    after_last_backward(monkeypatch, lambda _, gradient: gradient * dist.get_world_size())


def lost_micro_batch(monkeypatch):
    def backward(engine, *args, sound=drawbar.Engine.backward):
        if engine.is_gradient_accumulation_boundary():
            engine._native.discard_gradients()
        return sound(engine, *args)

    monkeypatch.setattr(drawbar.Engine, "backward", backward)


def lost_rank(_):
    return {
        "prepare": lambda engine: engine.module.blocks[1].weight.register_hook(lambda g: g * (dist.get_rank() != 1))
    }


def lost_gradient(monkeypatch):
    after_last_backward(monkeypatch, lambda name, gradient: gradient * (name != "blocks.0.bias"))


def lost_tail(monkeypatch):
    def without_tail(name, gradient):
        gradient.view(-1)[48:] *= name != "blocks.1.weight"
        return gradient

    after_last_backward(monkeypatch, without_tail)


def ten_percent_in_bf16(monkeypatch):
    after_last_backward(
        monkeypatch, lambda name, gradient: gradient * (1.1 if name.endswith("0.mlp.up_proj.weight") else 1)
    )
    return {"model": language_model(), "batches": BATCHES, **BF16}


def recomputed_with_other_dropout(monkeypatch):
    monkeypatch.setattr("drawbar._engine.recompute.checkpoint", functools.partial(checkpoint, preserve_rng_state=False))
    model = language_model(hf.GPT2Config(**DROPPING.to_diff_dict() | {"use_cache": False}))
    return {"model": model, "batches": BATCHES, "activation_checkpointing": {"enabled": True}}


def wrong_fused_layer(monkeypatch):
    def fuse(module, *args, sound=drawbar._engine.engine.FusedLayers):
        fused, norm = sound(module, *args), module.model.norm
        norm.forward = lambda states: nn.functional.rms_norm(states, norm.weight.shape, norm.weight, 0.1)
        return fused

    monkeypatch.setattr("drawbar._engine.engine.FusedLayers", fuse)
    return {"model": language_model(), "batches": BATCHES}


def norm_of_one_shard(monkeypatch):
    monkeypatch.setattr(drawbar.Engine, "get_global_grad_norm", lambda engine: engine._native.gradient_norm() / 3**0.5)


def no_clipping(monkeypatch):
    monkeypatch.setattr(drawbar.Engine, "gradient_clipping", lambda _: 0.05)


def ignored_schedule(monkeypatch):
    monkeypatch.setattr(LiveGroups, "send_changes", lambda *_: None)
    return {"prepare": lambda engine: engine.optimizer.param_groups[0].update(lr=0.025)}


def lost_state(monkeypatch):
    after_update(monkeypatch, lambda engine: engine.optimizer.state[engine.module.head.weight]["exp_avg"].zero_())
    return {"optimizer": ADAMW}


def decayed_unused_layer(monkeypatch):
    after_update(monkeypatch, lambda engine: engine.module.unused.weight.data.mul_(0.999))
    return {"model": seeded(Normed), "share": lambda batch: own_share(batch) | {"is_first": False}}


def weights_that_miss_a_rank(monkeypatch):
    model = seeded(Regression)
    model.head.bias.requires_grad_(False)
    after_update(monkeypatch, lambda engine: model.head.bias.data.add_(dist.get_rank() == 1))
    return {"model": model}


def same_samples(_):
    return {"share": lambda batch: batch}


FAULTS = {
    undivided_micro_batches: "step 1: the gradient .* not divided by the accumulation steps",
    summed_ranks: "step 1: the gradient .* not divided by the ranks",
    lost_micro_batch: "step 1: the gradient .* micro-batches are not summed alike: they count 0, 1 times",
    lost_rank: 'gradient of "blocks.1.weight" .* not averaged: they count 1, 0',
    lost_gradient: 'gradient of "blocks.0.bias" .* has been lost',
    lost_tail: 'gradient of "blocks.1.weight" .* only its elements 48 to 48 of 49',
    ten_percent_in_bf16: r'gradient of "model.layers.0.mlp.up_proj.weight" .*1\.(09|1)',
    recomputed_with_other_dropout: 'gradient of "transformer.h.1.* no activation checkpointing',
    wrong_fused_layer: r'output\.loss on rank 0 .* "fused_layers": false',
    norm_of_one_shard: "the gradient norm is .* left out",
    no_clipping: "step 1: the update .* not clipped",
    ignored_schedule: "step 1: the update .* 2 times as far",
    lost_state: 'step 2: the update of "head.weight" .* state is wrong',
    decayed_unused_layer: 'update of "unused.weight" should be none',
    weights_that_miss_a_rank: 'ranks 0 and 1 have different values of "head.bias"',
    same_samples: "ranks 0 and 1 get the same samples",
}


@pytest.mark.parametrize("plant", FAULTS)
def test_a_planted_fault_is_named(plant, monkeypatch):
    if dist.get_world_size() == 1:
        pytest.skip("some faults need several ranks")
    verdict = verify(**{"model": seeded(Regression), "stage": 2} | (plant(monkeypatch) or {}))
    assert not verdict.holds and re.search(FAULTS[plant], str(verdict), re.DOTALL), str(verdict)
