"""An MLP and a loss that run over pieces of the sequence give the results of the whole, and keep less."""

import copy

import pytest
import torch
import torch.nn.functional as F
from support import (
    STAGES,
    assert_close,
    assert_same_weights,
    check_against_one_process,
    seeded,
    sgd,
    start,
    train,
    train_alone,
)
from torch import nn
from trainer_jobs import BATCHES, LLAMA, hf

import drawbar
from drawbar._fused import layers, loss

from deepspeed.runtime.sequence_parallel.ulysses_sp import TiledFusedLogitsLoss, TiledMLP  # isort: skip


class Block(nn.Sequential):
    def forward(self, x, shards):
        whole = nn.Sequential.forward
        return x + (TiledMLP.apply(whole, self, x, shards, list(self.parameters())) if shards else whole(self, x))


class Tiled(nn.Module):
    """Only under an engine does it run in pieces, and then each rank has another number of them."""

    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(37, 8)
        self.blocks = nn.ModuleList(Block(nn.Linear(8, 20), nn.Tanh(), nn.Linear(20, 8)) for _ in range(2))
        self.heads = nn.ModuleList([nn.Linear(8, 37)])

    def summed_loss(self, x, y, mask):
        return (F.cross_entropy(self.heads[0](x), y, reduction="none") * mask).sum()

    def forward(self, input_ids, attention_mask, labels):
        shards = 0 if len(input_ids) == 6 else 3 + torch.distributed.get_rank()
        x = self.table(input_ids)
        for block in self.blocks:
            x = block(x, shards)
        if not shards:
            return self.summed_loss(x.flatten(0, 1), input_ids.flatten(), attention_mask.flatten()) / input_ids.numel()
        total = TiledFusedLogitsLoss.apply(Tiled.summed_loss, self, x, input_ids, attention_mask, shards, [], "sum")
        return total / input_ids.numel()


@pytest.mark.parametrize("stage", STAGES)
def test_deepspeeds_names_give_the_results_of_the_whole(stage):
    check_against_one_process(Tiled, BATCHES, stage)


def test_the_mean_is_over_the_pieces_and_bad_arguments_are_refused():
    x, y = torch.arange(6.0).view(1, 6), torch.ones(1, 6)
    assert TiledFusedLogitsLoss.apply(lambda _, x, y: (x * y).sum(), None, x, y, None, 2, [], "mean") == (3 + 12) / 2
    for arguments in (x, y, None, 0, [], "sum"), (x, y, None, 2, [], "max"), (x, y[:, 1:], None, 2, [], "sum"):
        with pytest.raises(drawbar.InputError):
            TiledFusedLogitsLoss.apply(None, None, *arguments)


@pytest.fixture
def all_is_long(monkeypatch):
    monkeypatch.setattr(layers, "LONG_MLP", 8 * 24)
    monkeypatch.setattr(loss, "MANY_LOGITS", 8 * 37)


LONG = [{"input_ids": rows, "labels": rows} for rows in seeded(lambda: torch.randint(37, (3, 6, 20)))]


def language_model(checkpointing=None):
    model = seeded(lambda: hf.AutoModelForCausalLM.from_config(LLAMA))
    if checkpointing is not None:
        model.gradient_checkpointing_enable({"use_reentrant": checkpointing})
    return model


class Largest(torch.autograd.graph.saved_tensors_hooks):
    """It finds the most elements of any tensor with this last dimension that autograd has saved."""

    def __init__(self, width):
        super().__init__(self.note, lambda tensor: tensor)
        self.width, self.elements = width, 0

    def note(self, tensor):
        if tensor.shape[-1:] == (self.width,):
            self.elements = max(self.elements, tensor.numel())
        return tensor


@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("checkpointing", [False, True, "config"])
def test_a_long_sequence_runs_in_pieces_by_itself(stage, checkpointing, all_is_long, monkeypatch):
    reference = language_model()
    expected = train_alone(reference, sgd(reference.parameters()), LONG)
    rows, whole_swiglu = [], layers._whole_swiglu
    monkeypatch.setattr(layers, "_whole_swiglu", lambda *args: rows.append(args[2].shape[1]) or whole_swiglu(*args))
    by_config = checkpointing == "config"
    engine = start(
        language_model(None if by_config else checkpointing), stage, activation_checkpointing={"enabled": by_config}
    )
    with (logits := Largest(37)):
        assert_close(train(engine, LONG), expected)
    assert_same_weights(engine, reference)
    assert max(rows) == 1
    assert logits.elements == 0


def test_without_checkpointing_or_with_a_hook_an_mlp_stays_whole(all_is_long, monkeypatch):
    monkeypatch.setattr(layers, "on_pieces", None)
    train(start(language_model(), 2), LONG[:1])
    model = language_model(checkpointing=False)
    for layer in model.model.layers:
        layer.mlp.up_proj.register_forward_hook(lambda *_: None)
    train(start(model, 2), LONG[:1])


@pytest.mark.parametrize("stage", [0, 3])
def test_logits_that_the_loss_never_made_can_be_read_watched_and_trained_on(stage, all_is_long):
    reference = language_model(checkpointing=False)
    engine = start(copy.deepcopy(reference), stage)
    found = []
    for model in reference, engine:
        output = model(**LONG[0])
        output.logits.retain_grad()
        (output.loss + output.logits.square().mean()).backward()
        found.append([output.logits.grad, reference.lm_head.weight.grad if model is reference else None])
    assert_close(found[1][0], found[0][0], 1e-6)
    assert_close(drawbar.safe_get_full_grad(engine.lm_head.weight), found[0][1], 1e-5)
    engine.step()

    # They are those of their forward, although the weights have changed since.
    with torch.no_grad():
        expected = engine(input_ids=LONG[1]["input_ids"]).logits
    output = engine(**LONG[1])
    engine.backward(output.loss)
    engine.step()
    assert_close(output.logits, expected, 1e-5)


def test_long_rows_without_a_mask_take_torchs_attention(monkeypatch):
    monkeypatch.setattr("drawbar._fused.attention.LONG_ROW", 8)
    engine = start(seeded(lambda: hf.LlamaForCausalLM(LLAMA)), 2)
    engine(input_ids=BATCHES[0]["input_ids"])
    assert "2 attention (torch's is faster on long" in engine._fused.report()
