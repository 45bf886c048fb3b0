"""A curriculum of lengths reaches a model that knows nothing of it."""

import pytest
import torch
import transformers as hf
from support import (
    BATCH,
    Regression,
    assert_close,
    assert_same_weights,
    regression_batches,
    seeded,
    sgd,
    start,
    train,
    train_alone,
)
from torch import nn

import drawbar

LENGTHS = (4, 6, 8)
CURRICULUM = {
    "enabled": True,
    "curriculum_type": "seqlen",
    "min_difficulty": 2,
    "max_difficulty": 8,
    "schedule_type": "fixed_linear",
    "schedule_config": {"total_curriculum_step": 3, "difficulty_step": 2},
}
TOKENS = seeded(lambda: torch.randint(1, 20, (3, BATCH, 10)))


def llama():
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    return hf.LlamaForCausalLM(hf.LlamaConfig(vocab_size=20, initializer_range=0.3, **sizes))


class Recording(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(1))

    def forward(self, *args, **kwargs):
        self.seen = {**dict(enumerate(args)), **kwargs}
        return self.weight.sum()


def seen_by(model, *args, **kwargs):
    start(model, 0, curriculum_learning=CURRICULUM)(*args, **kwargs)
    return model.seen


def test_a_model_of_transformers_trains_on_the_start_of_each_sample():
    def batch_of(ids):
        positions = torch.arange(ids.shape[1]).expand_as(ids)
        return {"input_ids": ids, "labels": ids, "attention_mask": torch.ones_like(ids), "position_ids": positions}

    reference, engine = seeded(llama), start(seeded(llama), 3, curriculum_learning=CURRICULUM)
    cut = [batch_of(ids[:, :length].contiguous()) for ids, length in zip(TOKENS, LENGTHS, strict=True)]
    assert_close(train(engine, map(batch_of, TOKENS)), train_alone(reference, sgd(reference.parameters()), cut))
    assert_same_weights(engine, reference)
    with torch.no_grad():
        assert engine(TOKENS[0]).logits.shape[1] == 10


def test_only_what_has_an_entry_for_each_token_is_cut():
    ids, classes = TOKENS[0], torch.rand(BATCH, 10)
    seen = seen_by(Recording(), ids, labels=classes, attention_mask=torch.ones(BATCH, 1, 10, 10), pixels=ids[:, :7])
    shapes = {name: tuple(tensor.shape[1:]) for name, tensor in seen.items()}
    assert shapes == {0: (4,), "labels": (10,), "attention_mask": (1, 4, 4), "pixels": (7,)}


def test_a_decoders_labels_are_cut_by_themselves():
    model = Recording()
    model.config = hf.T5Config()
    seen = seen_by(model, input_ids=TOKENS[0][:, :3], labels=TOKENS[1])
    assert seen["input_ids"].equal(TOKENS[0][:, :3])
    assert seen["labels"].equal(TOKENS[1][:, :4])


def test_padding_on_the_left_is_passed_over():
    ids = torch.tensor([[0, 0, 0, 0, 1, 2, 3, 4, 5], [0, 0, 0, 0, 0, 0, 0, 1, 2]])
    assert seen_by(Recording(), input_ids=ids, attention_mask=ids > 0)["input_ids"].tolist() == [
        [1, 2, 3, 4],
        [0, 0, 1, 2],
    ]


def test_the_trainers_count_of_labels_follows_the_cut():
    seen = seen_by(Recording(), input_ids=TOKENS[0], labels=TOKENS[0], num_items_in_batch=2 * BATCH * 9)
    assert seen["num_items_in_batch"] == 2 * BATCH * 3


def test_a_forward_that_reads_the_length_gets_the_whole_batch():
    class Reading(Recording):
        def forward(self, **kwargs):
            self.seen = kwargs["input_ids"].shape[1], kwargs["curriculum_seqlen"]

    assert seen_by(Reading(), input_ids=TOKENS[0]) == (10, 4)


def test_a_length_that_nothing_applies_is_an_error_before_the_update():
    engine = start(seeded(Regression), 0, curriculum_learning=CURRICULUM)
    with pytest.raises(drawbar.InputError, match="has found no tokens to cut"):
        train(engine, regression_batches(1))
    assert_same_weights(engine, seeded(Regression), 0)
    engine = start(Regression(), 0, curriculum_learning=CURRICULUM)
    assert engine.curriculum_seqlen() == 4
    train(engine, regression_batches(1))
