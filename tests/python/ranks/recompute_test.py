"""The key "activation_checkpointing.enabled" has a model's blocks run again in backward."""

import copy
import pickle

import pytest
import torch
import transformers as hf
from support import BATCH, STAGES, assert_close, assert_same_weights, seeded, sgd, start, train, train_alone
from torch import nn
from torch.utils.checkpoint import checkpoint

ENABLED = {"activation_checkpointing": {"enabled": True}}
BATCHES = [{"input_ids": ids, "labels": ids} for ids in seeded(lambda: torch.randint(20, (2, BATCH, 6)))]


def llama():
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 2, "num_attention_heads": 2}
    return hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=20, initializer_range=0.3, **sizes))


def gpt2():
    sizes = {"n_embd": 8, "n_head": 2, "n_layer": 2, "resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0}
    return hf.GPT2LMHeadModel(hf.GPT2Config(vocab_size=20, initializer_range=0.3, **sizes))


def count_calls(module):
    calls = []
    module.register_forward_pre_hook(lambda *_: calls.append(1))
    return calls


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("make", [llama, gpt2])
def test_blocks_with_a_cache_run_twice_and_train_as_in_pytorch(make, stage):
    reference, engine = seeded(make), start(seeded(make), stage, **ENABLED)
    calls = count_calls((engine.model.layers if make is llama else engine.transformer.h)[0].mlp)
    assert_close(train(engine, BATCHES), train_alone(reference, sgd(reference.parameters()), BATCHES))
    assert_same_weights(engine, reference)
    assert len(calls) == 2 * len(BATCHES)
    output = engine(**BATCHES[0])
    engine.backward(output.loss)
    assert output.past_key_values.get_seq_length() == 6


@pytest.mark.parametrize(("stage", "uses_cache"), [(0, True), (3, False)])
def test_a_compiled_model_of_transformers_trains_as_in_pytorch(stage, uses_cache):
    reference, engine = seeded(llama), start(seeded(llama), stage, **ENABLED)
    engine.module.config.use_cache = uses_cache
    engine.compile(backend="eager")
    assert_close(train(engine, BATCHES), train_alone(reference, sgd(reference.parameters()), BATCHES))
    assert_same_weights(engine, reference)


class Noisy(nn.Module):
    """Its blocks draw random numbers, and change their buffers."""

    def __init__(self, run=lambda block, x: block(x)):
        super().__init__()
        self.run = run
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.utils.parametrizations.spectral_norm(nn.Linear(4, 4)), nn.BatchNorm1d(4), nn.Dropout())
            for _ in range(2)
        )

    def forward(self, x):
        for block in self.blocks:
            x = self.run(block, x)
        return x.square().mean()


X = seeded(lambda: torch.randn(BATCH, 4))


def step_once(engine):
    engine.backward(seeded(lambda: engine(X.clone().requires_grad_())))
    engine.step()


@pytest.mark.parametrize("stage", [0, 3])
def test_the_second_run_has_the_first_ones_random_numbers_and_buffers(stage):
    reference, engine = seeded(Noisy), start(seeded(Noisy), stage, **ENABLED)
    calls = count_calls(engine.blocks[0][1])
    step_once(engine)
    seeded(lambda: train_alone(reference, sgd(reference.parameters()), [{"x": X}]))
    assert_same_weights(engine, reference, 1e-6)
    assert len(calls) == 2


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_a_model_that_checkpoints_already_runs_no_third_time(is_reentrant):
    engine = start(Noisy(lambda block, x: checkpoint(block, x, use_reentrant=is_reentrant)), 0, **ENABLED)
    calls = count_calls(engine.blocks[0][1])
    step_once(engine)
    assert len(calls) == 2

    model = llama()
    model.gradient_checkpointing_enable({"use_reentrant": is_reentrant})
    calls = count_calls(model.model.layers[0].mlp)
    train(start(model, 0, **ENABLED), BATCHES[:1])
    assert len(calls) == 2


def test_the_model_can_be_compiled_copied_and_given_to_an_engine_without_the_key():
    def make():
        return nn.Sequential(*(nn.Sequential(nn.Linear(4, 4), nn.Tanh()) for _ in range(2)), nn.LayerNorm(4))

    reference, model = seeded(make), seeded(make)
    engine = start(model, 0, **ENABLED)
    for twin in copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        twin(X)[0, 0].backward()
        assert twin[0][0].weight.grad is not None
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    gradients = [torch.autograd.grad(one(x := X.clone().requires_grad_())[0, 0], x) for one in (compiled, reference)]
    assert_close(*gradients, 1e-6)

    engine, calls = start(model, 0), count_calls(model[0][1])
    engine.backward(engine(X).sum())
    assert len(calls) == 1
