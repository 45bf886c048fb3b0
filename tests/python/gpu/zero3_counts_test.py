"""What a ZeRO-3 step holds, gathers and waits for on the simulated GPU. A fault in these leaves the losses right."""

import functools
import itertools

import pytest
import simulated
import torch
from support import own_share, seeded, start, waits_in
from torch.utils.checkpoint import checkpoint
from trainer_jobs import (
    BATCHES,
    SAMPLES,
    SIZES,
    arguments,
    auto_config,
    hf,
    reset_clients,
    saved,
    sft_trainer,
)

if not simulated.IS_LOADED:
    pytest.skip("only the simulated GPU counts", allow_module_level=True)

import peft
import simulated_backend as native
from simulated import nccl

from drawbar._parallel import c10d

# The embedding and the head are each about as large as a block.
DEEP = hf.LlamaConfig(**SIZES | {"num_hidden_layers": 16, "vocab_size": 128}, use_cache=False)
# A unit is padded, so that each rank's shard starts on a cache line.
PADDING = 1.03


class Meter:
    """Counts from outside the engine: autograd tells which gradients exist, and NCCL which have been reduced."""

    def __init__(self, model):
        self.unit_bytes = sum(p.nbytes for p in model.model.layers[0].parameters())
        self.table_bytes = model.lm_head.weight.nbytes
        self.model_bytes = sum(p.nbytes for p in model.parameters())
        self.begin_step()
        for parameter in model.parameters():
            parameter.register_hook(self._count_gradient)

    def begin_step(self):
        self._first, self._produced, self.most_unreduced = len(nccl.collectives), 0, 0

    def collectives(self, kind):
        return [one for one in nccl.collectives[self._first :] if one.kind == kind and one.communicator.is_ours]

    def _count_gradient(self, gradient):
        self._produced += gradient.nbytes
        reduced = sum(one.bytes for one in self.collectives("reduce_scatter") if one.finished is not None)
        self.most_unreduced = max(self.most_unreduced, self._produced - reduced / PADDING)

    def check_step(self, is_first):
        assert self._produced == self.model_bytes
        assert self.most_unreduced <= 3 * self.unit_bytes
        # A gradient that came after its unit's reduction would have cost a second one.
        assert 1 <= sum(one.bytes for one in self.collectives("reduce_scatter")) / self.model_bytes <= PADDING
        gathers = self.collectives("all_gather")
        assert 1.9 <= sum(one.bytes for one in gathers) / self.model_bytes <= 2.1
        # Nothing runs before the embedding. Only the first step cannot know that backward begins with the head. Each
        # other gather has a unit's work between its start and its use.
        exposed = sum(one.bytes for one in gathers if one.finished == one.started)
        assert exposed // self.table_bytes == 1 + is_first


def checkpoint_within(model, reentrant):
    model.activation_checkpointing_enable({"use_reentrant": reentrant})


def checkpoint_round(model, reentrant):
    """Earlier releases of transformers checkpoint a block's call, so that a recomputation enters its unit again."""

    class Checkpointed(type(model.model.layers[0])):
        def __call__(self, *args, **kwargs):
            return checkpoint(functools.partial(super().__call__, **kwargs), *args, use_reentrant=reentrant)

    for layer in model.model.layers:
        layer.__class__ = Checkpointed


@pytest.mark.parametrize(
    ("checkpointing", "reentrant"),
    [(None, None), *itertools.product([checkpoint_within, checkpoint_round], [False, True])],
)
def test_a_step_of_a_llama(checkpointing, reentrant):
    model = seeded(lambda: hf.AutoModelForCausalLM.from_config(DEEP, attn_implementation="eager"))
    if checkpointing:
        checkpointing(model, reentrant)
    engine = start(model, 3, torch.optim.AdamW, zero_optimization={"stage": 3, "stage3_param_persistence_threshold": 0})
    meter = Meter(model)
    batch = {key: value.cuda() for key, value in own_share(BATCHES[0]).items()}
    for step in range(3):
        meter.begin_step()
        waits = waits_in(lambda: (engine.backward(engine(**batch).loss), engine.step()))
        meter.check_step(step == 0)
        assert waits == 2  # One counts the labels before the forward, and one is the update's.


def test_a_step_under_trl(shared_folder):
    saved(shared_folder, hf.AutoModelForCausalLM, DEEP)
    waits = []

    class Checks(hf.TrainerCallback):
        def on_train_begin(self, *_, model, **__):
            self.meter = Meter(model)

        def on_step_begin(self, *_, **__):
            self.meter.begin_step()
            self.waits_before = native.host_waits()

        def on_step_end(self, args, state, *_, **__):
            waits.append(native.host_waits() - self.waits_before)
            if stage == 3:
                self.meter.check_step(state.global_step == 1)

    for stage in 3, 0:
        trainer = sft_trainer(shared_folder, stage, max_steps=3)
        trainer.add_callback(Checks())
        trainer.train()
        reset_clients()
    # TRL and Trainer wait for their own figures too. At stage 0 the engine adds one wait, as engine_test.py shows.
    assert waits[:3] == waits[3:]


def test_saving_an_adapter_gathers_only_that(shared_folder, monkeypatch):
    # Frozen weights would be gathered in host memory, so that goes through a backend that records too.
    new_gloo = c10d._new_gloo
    monkeypatch.setattr(c10d, "_new_gloo", lambda *arguments: nccl.recorded(new_gloo(*arguments)))
    saved(shared_folder, hf.AutoModelForCausalLM, DEEP)
    args = arguments(shared_folder, auto_config(3), max_steps=1)
    base = hf.AutoModelForCausalLM.from_pretrained(shared_folder / "base")
    model = peft.get_peft_model(base, peft.LoraConfig(r=8, target_modules=["v_proj"]))
    trainer = hf.Trainer(model, args, train_dataset=SAMPLES)
    trainer.train()
    first = len(nccl.collectives)
    trainer.save_model(shared_folder / "tuned")
    # The small ones are the ranks' agreements on shapes and turns.
    moved = sum(one.bytes for one in nccl.collectives[first:] if one.bytes >= 512 and one.communicator.is_ours)
    assert moved == sum(p.nbytes for p in model.parameters() if p.requires_grad)
