"""Skipping the padding, and the head's rows without a label, leaves the loss and every gradient as they were."""

import copy
import gc
import pickle
import random
import weakref

import peft
import pytest
import torch
import transformers as hf
from support import (
    BATCH,
    assert_close,
    assert_same_weights,
    fused_report,
    own_share,
    savings,
    seeded,
    sgd,
    start,
    train,
)
from torch import nn
from torch.utils import _pytree as pytree
from torch.utils.checkpoint import checkpoint

import drawbar

TIME, INNER, VOCABULARY = 11, 24, 37
ENCODER = {"vocab_size": VOCABULARY, "hidden_size": 32, "intermediate_size": INNER, "num_hidden_layers": 2}
ENCODER |= {"num_attention_heads": 4, "initializer_range": 0.2, "pad_token_id": 0}
DECODER = ENCODER | {"num_key_value_heads": 2, "head_dim": 8}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 12, "mlp_only_layers": [0]}
WINDOW = {"sliding_window": 3, "layer_types": ["sliding_attention", "full_attention"], "query_pre_attn_scalar": 5}
CONFIGS = {
    "llama": hf.LlamaConfig(**DECODER),
    "mistral": hf.MistralConfig(**DECODER, sliding_window=3),
    "qwen2": hf.Qwen2Config(**DECODER, tie_word_embeddings=True, attention_dropout=0.2),
    "qwen3": hf.Qwen3Config(**DECODER),
    "qwen3_moe": hf.Qwen3MoeConfig(**DECODER, **EXPERTS, output_router_logits=True, router_aux_loss_coef=0.5),
    "smollm3": hf.SmolLM3Config(**DECODER, no_rope_layer_interval=2, bos_token_id=1, eos_token_id=2),
    "gemma3": hf.Gemma3TextConfig(**DECODER, **WINDOW),
    "gpt2": hf.GPT2Config(**ENCODER, n_inner=INNER, bos_token_id=1, eos_token_id=2),
    "bert": hf.BertConfig(**ENCODER),
    "roberta": hf.RobertaConfig(**ENCODER, attention_probs_dropout_prob=0.0),
    "xlm_roberta": hf.XLMRobertaConfig(**ENCODER),
}
ENCODERS = ("bert", "roberta", "xlm_roberta")
BOTH = "skipped the padding; skipped the head's rows without a label"


def model_of(family="llama", task=None, **changes):
    task = task or (hf.AutoModelForMaskedLM if family in ENCODERS else hf.AutoModelForCausalLM)
    config = copy.deepcopy(CONFIGS[family])
    config.update(changes)
    model = seeded(lambda: task.from_config(config))
    # A norm's weight starts as a constant, which would hide a wrong use of it.
    for parameter in model.parameters():
        if parameter.dim() == 1:
            parameter.data += 0.1 * torch.randn_like(parameter)
    return model


def batch_of(seed=0, layout="right"):
    """Dialogues with a label on about half of their tokens."""
    generator = torch.Generator().manual_seed(seed)
    tokens = torch.randint(3, VOCABULARY, (BATCH, TIME), generator=generator)
    mask = torch.arange(TIME) < torch.randint(3, TIME - 1, (BATCH, 1), generator=generator)
    mask = {"left": mask.flip(1), "holes": mask & (torch.arange(TIME) != 1)}.get(layout, mask)
    has_label = torch.rand(BATCH, TIME, generator=generator) < 0.5
    has_label &= torch.tensor(True) if layout == "labelled padding" else mask
    batch = {"input_ids": tokens * mask, "attention_mask": mask.long(), "labels": tokens.masked_fill(~has_label, -100)}
    if layout != "packed":
        return batch
    positions = torch.arange(TIME).expand(BATCH, TIME)
    return {
        "input_ids": tokens[mask][None],
        "labels": batch["labels"][mask][None],
        "position_ids": positions[mask][None],
    }


def gradients(loss, model):
    return torch.autograd.grad(loss, [p for p in model.parameters() if p.requires_grad], materialize_grads=True)


def compare(model, inputs, program=lambda output: output.loss):
    """Holds the program's loss and its gradients to an unfused copy's, from the same seed. Returns the engine."""
    reference = copy.deepcopy(model)
    engine = start(model, 0)
    found, expected = (program(seeded(lambda one=one: one(**inputs))) for one in (engine, reference))
    assert_close(found, expected, 2e-5)
    assert_close(gradients(found, engine), gradients(expected, reference), 5e-5)
    return engine


def saved_shapes(engine, inputs):
    shapes = set()
    with torch.autograd.graph.saved_tensors_hooks(
        lambda tensor: shapes.add(tuple(tensor.shape) or (1,)), lambda _: None
    ):
        engine(**inputs)
    return shapes


@pytest.mark.parametrize("layout", ["right", "left", "holes", "labelled padding"])
@pytest.mark.parametrize("family", CONFIGS)
def test_a_padded_batch_gives_the_same_gradients(family, layout):
    engine = compare(model_of(family), batch_of(layout=layout))
    assert savings(engine) == ("skipped the padding" if family in ENCODERS else BOTH)


@pytest.mark.parametrize("family", ["llama", "gemma3", "qwen3_moe", "gpt2"])
def test_a_packed_batch_gives_the_same_gradients(family):
    engine = compare(model_of(family, use_cache=False), batch_of(layout="packed"))
    assert savings(engine) == "skipped the head's rows without a label"


@pytest.mark.parametrize("seed", range(12))
def test_any_mask_and_labels_give_the_same_gradients(seed):
    choice = random.Random(seed)
    shape = choice.randint(1, 4), choice.choice([2, 7, 70, 150])
    mask, has_label = (seeded(lambda: torch.rand(shape), seed + n) < choice.random() for n in (100, 200))
    mask = mask.sort(descending=seed % 3 == 0).values if seed % 3 < 2 else mask
    tokens = torch.randint(3, VOCABULARY, shape)
    inputs = {"input_ids": tokens, "attention_mask": mask, "labels": tokens, "num_items_in_batch": tokens.numel()}
    inputs["shift_labels" if seed % 2 else "labels"] = tokens.masked_fill(~has_label, -100)
    compare(model_of(choice.choice(["llama", "mistral", "qwen3_moe"]), output_router_logits=False), inputs)


def test_only_the_tokens_and_the_labelled_rows_are_computed():
    inputs = batch_of()
    inputs["labels"][0, 1] = 5
    tokens, labelled = int(inputs["attention_mask"].sum()), int((inputs["labels"][:, 1:] != -100).sum())
    shapes = saved_shapes(start(model_of(), 0), inputs)
    assert {shape for shape in shapes if shape[-1] == INNER and len(shape) == 3} == {(1, tokens, INNER)}
    assert {shape for shape in shapes if shape[-1] == VOCABULARY} == {(labelled, VOCABULARY)}


@pytest.mark.parametrize("layout", ["right", "left"])
@pytest.mark.parametrize(
    ("family", "changes"), [("bert", {}), ("roberta", {}), ("llama", {}), ("llama", {"pad_token_id": 1}), ("gpt2", {})]
)
def test_a_classifier_gets_the_position_that_it_pools(family, changes, layout):
    model = model_of(family, hf.AutoModelForSequenceClassification, **changes)
    engine = compare(model, batch_of(layout=layout) | {"labels": torch.arange(BATCH) % 2})
    assert savings(engine) == ("" if changes else "skipped the padding")


def test_a_tagger_skips_the_padding_and_a_span_finder_does_not():
    inputs = batch_of(layout="labelled padding")
    tagger = model_of("bert", hf.AutoModelForTokenClassification, num_labels=VOCABULARY)
    assert savings(compare(tagger, inputs)) == "skipped the padding"
    del inputs["labels"]
    spans = dict.fromkeys(["start_positions", "end_positions"], torch.ones(BATCH, dtype=torch.long))
    assert savings(compare(model_of("bert", hf.AutoModelForQuestionAnswering), inputs | spans)) == ""


def test_without_labels_every_position_is_computed():
    inputs = {name: value for name, value in batch_of(layout="left").items() if name != "labels"}
    engine = compare(model_of(), inputs, lambda output: output.logits.square().mean())
    assert savings(engine).startswith("computed the padding (the call has no labels for its tokens)")


@pytest.mark.parametrize("has_tokens", [True, False])
def test_a_batch_in_which_nothing_has_a_label_gives_no_gradient(has_tokens):
    inputs = batch_of() | {"labels": torch.full((BATCH, TIME), -100)}
    inputs["attention_mask"] *= has_tokens
    engine = start(model_of(), 0)
    assert engine(**inputs).loss.isnan()
    loss = engine(**inputs, num_items_in_batch=5).loss
    assert loss == 0
    assert not any(gradient.any() for gradient in gradients(loss, engine))


@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("way", ["plain", "lora", "dora", "checkpointed", "reentrant", "by config", "own head unit"])
def test_training_matches_one_process(way, stage, monkeypatch):
    def make_model():
        model = model_of()
        if way in ("checkpointed", "reentrant"):
            model.gradient_checkpointing_enable({"use_reentrant": way == "reentrant"})
        lora = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False, use_dora=way == "dora")
        return seeded(lambda: peft.get_peft_model(model, lora)) if way.endswith("ora") else model

    monkeypatch.setattr("drawbar._zero.units.LARGE_TABLE", 1 if way == "own head unit" else 1 << 24)
    batches = [batch_of(seed, layout) for seed, layout in enumerate(["right", "left", "right"])]
    batches[2]["labels"][:2] = -100  # The first rank has no label.
    reference, world = make_model(), torch.distributed.get_world_size()
    optimizer = sgd(p for p in reference.parameters() if p.requires_grad)
    engine = start(make_model(), stage, activation_checkpointing={"enabled": way == "by config"})
    for batch in batches:
        optimizer.zero_grad()
        expected = reference(**batch, num_items_in_batch=30).loss
        expected.backward()
        optimizer.step()
        share = {"num_items_in_batch": torch.full([world], 30 / world)}
        assert_close(train(engine, [batch | share]), [expected.item()])
    assert_same_weights(engine, reference)
    assert savings(engine) == BOTH


@pytest.mark.parametrize("way", ["within the block", "round the block", "round the model"])
def test_checkpointing_replays_the_dropout_of_each_batch(way):
    def loss(model):
        batches = batch_of(), batch_of(layout="left")  # They have as many tokens, in other places.
        if way == "round the model":
            return sum(checkpoint(lambda one: model(**one).loss, one, use_reentrant=False) for one in batches)
        return sum(model(**one).loss for one in batches)

    model, reference = model_of("bert"), model_of("bert")
    if way == "within the block":
        model.gradient_checkpointing_enable()
    engine = start(model, 0, activation_checkpointing={"enabled": way == "round the block"})
    found, expected = (gradients(seeded(lambda one=one: loss(one)), one) for one in (engine, reference))
    assert_close(found, expected)
    assert savings(engine) == "skipped the padding"


def test_hidden_states_and_the_cache_have_the_batchs_shape():
    def results(model):
        output = model(**inputs, output_hidden_states=True, use_cache=True)
        more = {"input_ids": inputs["input_ids"][:, :1], "attention_mask": torch.cat([mask, mask[:, :1]], 1)}
        return [states[mask] for states in output.hidden_states], model(**more, cache=output.cache).logits

    inputs, engine = batch_of(), start(model_of("gemma3"), 0)
    mask = inputs["attention_mask"].bool()
    assert_close(results(engine), results(model_of("gemma3")))
    assert savings(engine).startswith("skipped the padding")


class Shift(nn.Module):
    def forward(self, x):
        return x + x.roll(1, 1)


def hook_a_block(model):
    model.model.layers[0].register_forward_hook(lambda _, __, output: Shift()(output))


def hook_a_layer(model):
    model.model.layers[1].mlp.register_forward_hook(lambda _, __, output: Shift()(output))


def add_a_layer(model):
    model.model.layers[1].mlp = nn.Sequential(model.model.layers[1].mlp, Shift())


def patch_a_layer(model):
    model.model.layers[1].mlp.forward = Shift().forward


def hook_the_norm(model):
    model.model.norm.register_forward_hook(lambda _, __, output: Shift()(output))


def wrap_the_head(model):
    model.lm_head = nn.Sequential(Shift(), model.lm_head)


def patch_the_backbone(model):
    own = model.model.forward
    model.model.forward = lambda **given: type(found := own(**given))(Shift()(found.last_hidden_state))


def replace_the_loss(model):
    model.loss_function = lambda logits, **_: logits.logsumexp(-1).square().mean()


def drop_a_block(model):
    model.config.num_hidden_layers = 1


@pytest.mark.parametrize("is_late", [False, True])
@pytest.mark.parametrize(
    "change",
    [
        *(hook_a_block, hook_a_layer, add_a_layer, patch_a_layer, drop_a_block),
        *(hook_the_norm, wrap_the_head, patch_the_backbone, replace_the_loss),
    ],
)
def test_a_programs_own_code_sees_the_padded_batch(change, is_late):
    model, reference, inputs = model_of(), model_of(), batch_of(layout="left")
    engine = start(model, 0) if is_late else None
    change(model)
    change(reference)
    engine = engine or start(model, 0)
    assert_close(gradients(engine(**inputs).loss, engine), gradients(reference(**inputs).loss, reference))
    assert savings(engine).startswith("skipped" if change is drop_a_block else "computed")


def test_a_subclass_may_read_any_position():
    class Pooling(hf.LlamaForCausalLM):
        def forward(self, **inputs):
            output = super().forward(**inputs)
            output.loss = output.logits.square().mean()
            return output

    Pooling.__name__ = "PoolingForCausalLM"
    engine = compare(seeded(lambda: Pooling(CONFIGS["llama"])), batch_of())
    assert savings(engine) == "computed the padding (the model has a forward of its own)"


def ones_like_logits():
    return torch.ones(BATCH // torch.distributed.get_world_size(), TIME, VOCABULARY)


READINGS = {
    "attribute": lambda output: output.logits,
    "key": lambda output: output["logits"],
    "index": lambda output: output[1],
    "slice": lambda output: output[:2][1],
    "get": lambda output: output.get("logits"),
    "values": lambda output: list(output.values())[1],
    "dict": lambda output: dict(output)["logits"],
    "vars": lambda output: vars(output)["logits"],
    "leaves": lambda output: pytree.tree_leaves(output)[1],
    "mapped": lambda output: pytree.tree_map(lambda one: one, output).logits,
    "copy": lambda output: copy.copy(output).logits,
    "pickle": lambda output: pickle.loads(pickle.dumps(output)).logits,
    "torch.func": lambda output: torch.func.grad(lambda ones: (output.logits * ones).sum())(ones_like_logits()),
    "compiled": lambda output: torch.compile(lambda one: one.logits + 0, backend="eager")(output),
    "inference": torch.inference_mode()(lambda output: output.logits),
}


@pytest.mark.parametrize("width", [32, 256])  # With the wider one, a copy of the weight would not pay.
def test_logits_are_those_of_their_forward_however_late_they_are_read(width, monkeypatch):
    monkeypatch.setattr("drawbar._zero.units.LARGE_TABLE", 1)
    inputs, make = own_share(batch_of()), lambda: model_of(hidden_size=width, use_cache=False)
    engine, mask = start(make(), 3), inputs["attention_mask"].bool()
    outputs = [engine(**inputs) for _ in READINGS]
    engine.backward(sum(output.loss + output["loss"] + output[0] for output in outputs))
    engine.step()
    assert not any(type(output) is hf.modeling_outputs.CausalLMOutputWithPast for output in outputs)
    expected = make()(**inputs).logits[mask]
    for output, read in zip(outputs, READINGS.values(), strict=True):
        assert type(read(output)) is torch.Tensor
        assert_close(read(output)[mask], expected)


def with_a_penalty(output):
    return output.loss + output.logits[:, :3].square().mean()


def with_a_hook(output):
    loss = 2 * output.loss
    output.logits.register_hook(lambda gradient: gradient * torch.arange(VOCABULARY) / VOCABULARY)
    return loss


@pytest.mark.parametrize("program", [with_a_penalty, with_a_hook])
def test_gradients_pass_through_logits_that_were_read(program):
    model = model_of()
    model.lm_head.bias = nn.Parameter(torch.randn(VOCABULARY))
    assert savings(compare(model, batch_of(), program)) == BOTH


def test_a_further_loss_may_mask_the_padding_as_usual():
    def program(output):
        unit = output.logits / output.logits.norm(dim=-1, keepdim=True)
        return output.loss + (unit[:, :-1, 0] * inputs["attention_mask"][:, 1:]).sum()

    inputs = batch_of(layout="left")
    inputs["input_ids"].clamp_(min=1)  # The padding token's embedding is zero.
    assert savings(compare(model_of(), inputs, program)) == BOTH


def test_peft_may_train_a_classifiers_head_beside_the_adapters():
    lora = peft.LoraConfig(r=2, task_type="SEQ_CLS", lora_dropout=0.2, init_lora_weights=False)
    model = peft.get_peft_model(model_of("bert", hf.AutoModelForSequenceClassification), lora)
    assert savings(compare(model, batch_of() | {"labels": torch.arange(BATCH) % 2})) == "skipped the padding"


def test_logits_that_the_model_changes_or_returns_in_a_tuple_are_whole():
    compare(model_of("gemma3", final_logit_softcapping=2.0), batch_of())
    compare(model_of(), batch_of() | {"return_dict": False}, lambda output: output[0] + output[1][:, :3].mean())


def test_the_copy_of_the_head_goes_with_the_output():
    engine = start(model_of(), 0)
    gc.disable()
    try:
        output = engine(**batch_of())
        loss, weight = output.loss, weakref.ref(dict.get(output, "logits").compute_others.args[1])
        del output
        assert weight() is None
        engine.backward(loss)
    finally:
        gc.enable()


def test_a_family_is_added_in_a_few_lines(monkeypatch):
    model = seeded(lambda: hf.Olmo2ForCausalLM(hf.Olmo2Config(**DECODER, eos_token_id=2)))
    assert "not in drawbar.fused.FAMILIES" in savings(compare(copy.deepcopy(model), batch_of()))
    family = {"Olmo2DecoderLayer": "block", "Olmo2MLP": "swiglu", "Olmo2RMSNorm": "rms_norm"}
    monkeypatch.setitem(drawbar.fused.FAMILIES, "transformers.models.olmo2.modeling_olmo2", family)
    engine = compare(model, batch_of())
    assert savings(engine) == BOTH
    assert fused_report(engine) == "ran fused: 2 attention, 15 linear, 1 loss head, 9 RMSNorm, 2 SwiGLU"
    family["Olmo2MLP"] = "swish"
    with pytest.raises(drawbar.InputError, match=r"""olmo2"\]\["Olmo2MLP"\] is 'swish'; use a Plugin, or one of"""):
        start(model, 0)
    family["Olmo2MLP"] = "rms_norm"
    with pytest.raises(drawbar.InputError, match='but that class has no attribute "weight"'):
        start(model, 0)
