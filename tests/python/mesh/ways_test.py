"""Each way, and each pair of them, against one process."""

import copy
import functools
import itertools
from typing import ClassVar
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from mesh_jobs import (
    HEADS,
    LORA,
    SIZES,
    TOLERANCE,
    WAYS,
    assert_weights,
    batches,
    check,
    config_for,
    hf,
    make,
    start,
    train,
    train_alone,
)
from support import assert_close, savings, seeded
from torch import nn

import drawbar

LAYOUTS = [*itertools.combinations(WAYS, 1), *itertools.combinations(WAYS, 2)]
SEQUENCE_4 = {"sequence_parallel_size": 4}


@pytest.mark.parametrize("stage", range(4))
@pytest.mark.parametrize("ways", LAYOUTS, ids="+".join)
def test_the_loss_the_norm_and_the_weights_are_those_of_one_process(ways, stage):
    # Over the stages, each layout has each of these on and off.
    turn = stage + LAYOUTS.index(ways)
    more = {"gradient_accumulation_steps": 1 if turn % 4 == 0 else 2, "fused_layers": turn % 4 != 1}
    more["activation_checkpointing"] = {"enabled": turn % 2 == 0}
    check(functools.partial(make, "qwen3_moe", LORA if turn % 4 == 3 else None), ways, stage, **more)


@pytest.mark.parametrize(
    ("family", "ways"),
    [
        ("llama", ["tensor"]),
        ("phi3", ["tensor", "sequence"]),
        ("ergo", ["expert"]),  # a norm has a weight for each expert
        ("beam", ["sequence"]),  # a scale for each position multiplies the queries
        ("mixtral", ["expert", "sequence"]),
        ("deepseek", ["expert", "tensor"]),
        ("deepseek", ["expert", "sequence", "tensor", "hybrid"]),
    ],
)
def test_families_with_tied_heads_biases_fused_projections_windows_and_router_losses(family, ways):
    check(functools.partial(make, family), ways, 3)


@pytest.mark.parametrize("attention", ["sdpa", "eager"])
@pytest.mark.parametrize("layout", ["padded", "packed"])
def test_a_sequence_on_more_ranks_than_the_model_has_heads_of_keys(layout, attention):
    check(functools.partial(make, "llama", attn_implementation=attention), [], 2, batches(layout), **SEQUENCE_4)


@pytest.mark.parametrize("is_reentrant", [False, True])
def test_transformers_own_checkpointing(is_reentrant):
    def build():
        model = make("qwen3_moe")
        model.gradient_checkpointing_enable({"use_reentrant": is_reentrant})
        return model

    check(build, ["sequence", "tensor", "expert"], 3)


def test_one_expert_a_rank_and_ranks_that_get_no_token():
    rows = [{"input_ids": torch.full((8, 2), token), "labels": torch.full((8, 2), token)} for token in (3, 4)]
    check(functools.partial(make, "qwen3_moe"), [], 1, rows, expert_parallel={"enabled": True, "autoep_size": 4})


def test_the_outputs_are_whole_and_a_sequence_may_be_shorter_than_its_group():
    engine, reference = start(make("llama"), [], 3, **SEQUENCE_4), make("llama")
    for length in 11, 3:
        rows = batches()[0]["input_ids"][:2, :length]
        actual, expected = (
            model(input_ids=rows, labels=rows, output_hidden_states=True) for model in (engine, reference)
        )
        for key in "loss", "logits", "hidden_states":
            assert_close(actual[key], expected[key], TOLERANCE)


def test_dropout_on_unequal_pieces_leaves_a_group_drawing_alike():
    engine = start(make("llama", {"target_modules": ["up_proj"], "lora_dropout": 0.1}), [], 1, **SEQUENCE_4)
    torch.manual_seed(0)
    train(engine.train(), batches()[:1])
    dist.all_gather_object(draws := [None] * 4, torch.rand(1).item())
    assert draws == 4 * draws[:1] != 4 * [seeded(lambda: torch.rand(1).item(), 0)]


def test_a_norm_with_a_row_for_each_head_is_cut_and_the_attentions_are_whole():
    config = hf.CohereConfig(**SIZES, **HEADS, use_qk_norm=True, attn_implementation="eager", eos_token_id=2)
    models = check(lambda: seeded(lambda: hf.CohereForCausalLM(config)), ["tensor"], 1)
    assert_close(*(one(batches()[0]["input_ids"], output_attentions=True).attentions for one in models), TOLERANCE)


def test_generation_and_a_copy_of_the_model_compute_as_the_engine_does():
    engine, reference = start(make("qwen3_moe"), ["sequence", "tensor", "expert"], 2).eval(), make("qwen3_moe").eval()
    rows, options = batches()[0]["input_ids"][:2], {"max_new_tokens": 3, "do_sample": False}
    assert torch.equal(engine.generate(rows, **options), reference.generate(rows, **options))
    assert_close(copy.deepcopy(engine)(rows).logits, reference(rows).logits, TOLERANCE)


def test_tensor_ranks_skip_the_padding_and_share_out_the_rows_of_the_head(monkeypatch):
    counts, late_logits = [], drawbar._fused.loss.late_logits
    monkeypatch.setattr(
        drawbar._fused.loss, "late_logits", lambda *args: counts.append(len(args[3])) or late_logits(*args)
    )
    engine, batch = start(make("llama"), ["tensor"], 0), batches()[0]
    engine(**batch)
    assert "skipped the padding" in savings(engine)
    assert counts[0] <= (batch["labels"] != -100).sum() // 2 + 1


@pytest.mark.parametrize("way", ["tensor", "sequence", "expert"])
def test_no_exchange_reads_the_logits_that_the_loss_has_left_out(way, monkeypatch):
    monkeypatch.setattr(drawbar._fused.late_logits, "_compute", read := mock.Mock())
    output = start(make("qwen3_moe"), [way], 0)(**batches()[0])
    assert not read.called
    assert output.logits is not None and read.called


def test_a_classifier_on_a_cut_sequence():
    config = hf.BertConfig(**SIZES, num_attention_heads=2, hidden_dropout_prob=0, attention_probs_dropout_prob=0)
    given = [
        {"input_ids": one["input_ids"], "attention_mask": one["attention_mask"], "labels": torch.arange(8) % 2}
        for one in batches()
    ]
    check(lambda: seeded(lambda: hf.BertForSequenceClassification(config)), ["sequence"], 1, given)


class OwnModel(nn.Module):
    tp_plan: ClassVar = {"blocks.*.0": "colwise", "blocks.*.2": "rowwise"}

    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(nn.Sequential(nn.Linear(11, 8), nn.Tanh(), nn.Linear(8, 11)) for _ in range(2))

    def forward(self, input_ids, **_):
        x = input_ids / 37
        for block in self.blocks:
            x = x + block(x)
        return hf.modeling_outputs.CausalLMOutput(loss=x.square().mean())


def test_a_model_of_ones_own_is_cut_by_its_plan_and_starts_from_the_first_ranks_weights():
    engine, reference = (
        start(seeded(OwnModel, dist.get_rank()), [], 3, tensor_parallel={"autotp_size": 4}),
        seeded(OwnModel),
    )
    assert engine.blocks[0][0].weight.shape == (2, 11)
    assert_close(train(engine, batches()), train_alone(reference, batches(), 1), TOLERANCE)
    assert_weights(engine, reference.state_dict())


def test_the_parts_of_a_model_from_zero_init():
    config = config_for(["tensor", "expert"], 3)
    with drawbar.zero.Init(config_dict_or_path=config):
        model = make("qwen3_moe")
    with drawbar.zero.GatheredParameters(model.parameters()):
        expected = copy.deepcopy(model.state_dict())
    assert_weights(drawbar.initialize(model=model, config=config)[0], expected, 0)


def test_the_loader_gives_a_group_the_same_samples_and_each_sample_once():
    config = config_for(["sequence"], 0)
    engine, _, loader, _ = drawbar.initialize(model=make("llama"), config=config, training_data=range(16))
    shares = [None] * 4
    dist.all_gather_object(shares, torch.cat(list(loader)).tolist())
    assert (engine.train_batch_size(), engine.train_micro_batch_size_per_gpu()) == (8, 4)
    assert (shares[0], shares[2]) == (shares[1], shares[3])
    assert sorted(shares[0] + shares[2]) == list(range(16))


def test_four_ranks_save_at_most_035_of_the_activations():
    config = hf.LlamaConfig(**SIZES | {"num_hidden_layers": 4, "vocab_size": 64}, num_attention_heads=4)
    rows = seeded(lambda: torch.randint(64, (1, 256)))

    def saved_bytes(**keys):
        engine, storages = start(seeded(lambda: hf.LlamaForCausalLM(config)), [], 0, **keys), {}
        weights = {p.untyped_storage().data_ptr() for p in engine.parameters()}

        def count(tensor):
            storages[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(count, lambda tensor: tensor):
            _loss = engine(input_ids=rows, labels=rows).loss
        return sum(size for address, size in storages.items() if address not in weights)

    assert saved_bytes(**SEQUENCE_4) <= 0.35 * saved_bytes()
