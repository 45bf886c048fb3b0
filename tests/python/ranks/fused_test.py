"""With the fused layers, a model of transformers gives what it gives without them in double precision."""

import copy
import functools
from pathlib import Path

import peft
import pytest
import torch
import torch.distributed as dist
import transformers as hf
from support import (
    BATCH,
    Regression,
    assert_close,
    assert_same_weights,
    check_against_one_process,
    fused_report,
    regression_batches,
    seeded,
    sgd,
    start,
    train,
    train_alone,
)
from torch.multiprocessing.reductions import StorageWeakRef
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS
from transformers.models.llama import modeling_llama

import drawbar

SIZES = {"vocab_size": 37, "hidden_size": 32, "intermediate_size": 24, "num_hidden_layers": 2, "pad_token_id": 0}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8, "initializer_range": 0.2}
GPT2 = {"vocab_size": 37, "n_embd": 16, "n_layer": 2, "n_head": 2, "resid_pdrop": 0.0, "embd_pdrop": 0.0}
CONFIGS = {
    "llama": hf.LlamaConfig(**SIZES, mlp_bias=True),
    "mistral with a window": hf.MistralConfig(**SIZES, sliding_window=3),
    "qwen2": hf.Qwen2Config(**SIZES, tie_word_embeddings=True),
    "qwen3": hf.Qwen3Config(**SIZES),
    "smollm3": hf.SmolLM3Config(**SIZES, no_rope_layer_interval=2, bos_token_id=1, eos_token_id=2),
    "gpt2": hf.GPT2Config(**GPT2, attn_pdrop=0.0, scale_attn_by_inverse_layer_idx=True),
}
ALL_FUSED = {
    "gpt2": "2 attention, 2 GELU, 5 LayerNorm, 9 linear, 1 loss head",
    "qwen3": "2 attention, 15 linear, 1 loss head, 9 RMSNorm, 2 SwiGLU",
}
ALL_OF_LLAMA = "2 attention, 15 linear, 1 loss head, 5 RMSNorm, 2 SwiGLU"
TOKENS = seeded(lambda: torch.randint(1, 37, (3, BATCH, 9)))
BATCHES = [{"input_ids": rows, "labels": rows} for rows in TOKENS]
PADDING = torch.arange(9) < torch.arange(4, 4 + BATCH)[:, None]
CALLS = {
    "plain": {},
    "right padding": {"attention_mask": PADDING.long(), "labels": TOKENS[0].masked_fill(~PADDING, -100)},
    "left padding": {"attention_mask": PADDING.flip(1).long()},
    "packed": {"position_ids": torch.arange(9).remainder(5).expand(BATCH, 9), "use_cache": False},
    "counted": {"num_items_in_batch": torch.tensor(11), "ignore_index": 5},
    "shifted": {"shift_labels": TOKENS[1], "position_ids": torch.arange(3, 12).expand(BATCH, 9)},
}


def model_of(family, **options):
    return seeded(lambda: hf.AutoModelForCausalLM.from_config(copy.deepcopy(CONFIGS[family]), **options))


def compare(model, inputs):
    """Compares the outputs and gradients with a copy's in double precision, and returns the engine's report."""
    reference = copy.deepcopy(model).double()
    expected = reference(**inputs)
    expected.loss.backward()
    engine = start(model, 0)
    found = engine(**inputs)
    assert_close(found.loss, expected.loss, 2e-5)
    mask = inputs.get("attention_mask", inputs["input_ids"]).bool()
    assert_close(found.logits[mask].softmax(-1), expected.logits[mask].softmax(-1), 1e-5)
    engine.backward(found.loss)
    for own, theirs in zip(engine.parameters(), reference.parameters(), strict=True):
        if theirs.grad is not None:
            assert_close(drawbar.safe_get_full_grad(own), theirs.grad, 2e-5)
    return fused_report(engine)


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("family", CONFIGS)
def test_every_layer_runs_fused_and_gives_the_same_gradients(family, call):
    assert compare(model_of(family), BATCHES[0] | CALLS[call]) == f"ran fused: {ALL_FUSED.get(family, ALL_OF_LLAMA)}"


def test_an_encoder_gets_fused_attention_on_padded_batches():
    sizes = {key: SIZES[key] for key in SIZES.keys() - {"head_dim", "num_key_value_heads"}}
    config = hf.BertConfig(**sizes, hidden_dropout_prob=0.0, attention_probs_dropout_prob=0.0)
    assert "not fused" not in compare(seeded(lambda: hf.BertForMaskedLM(config)), BATCHES[0] | CALLS["right padding"])
    assert "2 attention (torch's is as fast" in compare(seeded(lambda: hf.BertForMaskedLM(config)), BATCHES[0])


def test_a_batch_without_labels_has_a_loss_of_nan_and_no_gradient():
    engine = start(model_of("llama"), 0)
    loss = engine(input_ids=TOKENS[0], labels=torch.full_like(TOKENS[0], -100)).loss
    assert loss.isnan()
    assert not any(gradient.any() for gradient in torch.autograd.grad(loss, list(engine.parameters())))


def test_calls_that_are_not_known_run_unfused_and_say_why():
    holes = {"attention_mask": torch.arange(9).ne(4).long().expand(BATCH, 9)}
    assert compare(model_of("llama"), BATCHES[0] | holes).endswith("not fused: 2 attention (a mask with gaps)")
    additive = {"attention_mask": seeded(lambda: torch.randn(BATCH, 1, 9, 9))}
    engine, reference = start(model_of("llama"), 0), model_of("llama")
    assert_close(engine(**BATCHES[0], **additive).loss, reference(**BATCHES[0], **additive).loss, 1e-5)
    assert fused_report(engine).endswith("not fused: 2 attention (a mask that is not boolean)")
    report = compare(model_of("llama", attn_implementation="eager"), BATCHES[0])
    assert report.endswith('not fused: 2 attention (its implementation is "eager")')
    with pytest.raises(IndexError, match="out of bounds"):
        engine(input_ids=TOKENS[0], labels=TOKENS[0] + 37)


def thrice(function):
    return functools.wraps(function)(lambda *args, **kwargs: 3 * function(*args, **kwargs))


@pytest.mark.parametrize("is_late", [False, True])
@pytest.mark.parametrize(
    ("owner", "name", "unfused"),
    [
        (modeling_llama.LlamaMLP, "forward", "2 SwiGLU"),
        (modeling_llama.LlamaRMSNorm, "forward", "5 RMSNorm"),
        (hf.activations.SiLUActivation, "forward", "2 SwiGLU"),
        (torch.nn.functional, "linear", "15 linear"),
        (torch.nn.functional, "scaled_dot_product_attention", "2 attention"),
        (hf.integrations.sdpa_attention, "repeat_kv", "2 attention"),
        (torch.nn.functional, "cross_entropy", "1 loss head"),
    ],
)
def test_a_patch_counts_before_and_after_initialize(owner, name, unfused, is_late, monkeypatch):
    engine = start(model_of("llama"), 0) if is_late else None
    monkeypatch.setattr(owner, name, thrice(getattr(owner, name)))
    engine = engine or start(model_of("llama"), 0)
    inputs = BATCHES[0] | CALLS["right padding"]
    torch.testing.assert_close(engine(**inputs).loss, model_of("llama")(**inputs).loss, rtol=1e-4, atol=0)
    assert fused_report(engine).endswith(f"not fused: {unfused} (patched by other code)")


def test_replaced_attention_and_rotation_count(monkeypatch):
    rotate = modeling_llama.apply_rotary_pos_emb
    monkeypatch.setattr(modeling_llama, "apply_rotary_pos_emb", lambda q, k, *angles: rotate(2 * q, k, *angles))
    assert "not fused" not in compare(model_of("llama"), BATCHES[0])
    monkeypatch.setitem(ALL_ATTENTION_FUNCTIONS._global_mapping, "sdpa", lambda _, q, *__, **___: (q.mT.mT, None))
    assert compare(model_of("llama"), BATCHES[0]).endswith("not fused: 2 attention (patched by other code)")


@pytest.mark.parametrize("version", ["4.56.2", "5.28.0", "5.27.0.dev0"])
def test_an_unknown_release_keeps_its_own_forwards(version, monkeypatch):
    monkeypatch.setattr("transformers.__version__", version)
    report = compare(model_of("llama"), BATCHES[0])
    assert report.startswith("ran fused: 15 linear; ")
    assert report.count(f"(transformers {version} is not known)") == 4


@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("way", ["plain", "lora", "checkpointed", "reentrant"])
def test_training_and_generating(way, stage):
    def make_model():
        model = model_of("llama")
        if way != "plain":
            model.gradient_checkpointing_enable({"use_reentrant": way == "reentrant"})
        lora = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
        return seeded(lambda: peft.get_peft_model(model, lora)) if way == "lora" else model

    reference = make_model()
    batches = [batch | CALLS["left padding"] for batch in BATCHES]
    expected = train_alone(reference, sgd(p for p in reference.parameters() if p.requires_grad), batches)
    engine = start(make_model(), stage)
    assert_close(train(engine, batches), expected)
    assert "not fused" not in fused_report(engine)
    assert_same_weights(engine, reference)
    prompt = {"input_ids": TOKENS[0, :2, :4], "max_new_tokens": 4, "min_new_tokens": 4}
    assert engine.eval().generate(**prompt).equal(reference.eval().generate(**prompt))
    assert fused_report(engine).endswith("2 attention (in some calls: keys from a cache or another sequence)")


def test_a_loaded_model_stays_fused_when_it_changes_mode_before_backward(shared_folder):
    model_of("llama").save_pretrained(shared_folder, is_main_process=dist.get_rank() == 0)
    dist.barrier()
    engine = start(hf.AutoModelForCausalLM.from_pretrained(shared_folder), 3)
    engine.module.train().gradient_checkpointing_enable()
    loss = engine.module(**BATCHES[0]).loss
    engine.module.eval().train()
    engine.backward(loss)
    assert fused_report(engine) == f"ran fused: {ALL_OF_LLAMA}"


def test_bf16_runs_fused_on_any_cpu():
    reference = model_of("llama").bfloat16().float()
    engine = start(model_of("llama"), 2, precision={"type": "bf16", "params": {"compute": "native"}})
    assert_close(engine(**BATCHES[0]).loss, reference(**BATCHES[0]).loss, 0.02)
    assert fused_report(engine) == f"ran fused: {ALL_OF_LLAMA}"


def test_one_line_reports_after_the_first_step(messages):
    model = model_of("llama")
    model.model.layers[0].mlp.act_fn.register_forward_hook(lambda *_: None)
    engine = start(model, 2)
    assert "fused" not in messages.text
    train(engine, BATCHES)
    line = (
        "note: fused layers: ran fused: 2 attention, 15 linear, 1 loss head, 5 RMSNorm, 1 SwiGLU; "
        "not fused: 1 SwiGLU (a hook on its act_fn)"
    )
    assert [one for one in messages.messages if "fused" in one] == [line] * (engine.global_rank == 0)


class Swish(torch.nn.Module):
    def forward(self, x):
        return x * torch.sigmoid(2 * x)


class Scale(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x)


@pytest.mark.parametrize("stage", [0, 3])
def test_the_table_of_families_names_layer_plugins(stage, monkeypatch):
    def make_model():
        model = Regression()
        model.blocks[1] = torch.nn.Sequential(Scale(7, 7), Swish(), Scale(7, 7, bias=False))
        return model

    swish = drawbar.fused.Plugin("example", "swish", params={"beta": 2})
    linear = drawbar.fused.Plugin("fused", "linear", tensors=["weight", "bias"])
    monkeypatch.setitem(drawbar.fused.FAMILIES, __name__, {"Swish": swish, "Scale": linear})
    monkeypatch.setenv("DRAWBAR_PLUGIN_PATH", str(Path(drawbar.__file__).parents[2] / "examples"))
    engine, _ = check_against_one_process(make_model, regression_batches(), stage)
    assert fused_report(engine) == "ran fused: 1 example, 2 fused, 3 linear"


def test_backward_recomputes_swiglus_output():
    engine, products = start(model_of("llama"), 0), []
    down = engine.module.model.layers[0].mlp.down_proj
    down.register_forward_pre_hook(lambda _, inputs: products.append(StorageWeakRef(inputs[0].untyped_storage())))
    loss = engine(**BATCHES[0]).loss
    assert products[0].expired()
    engine.backward(loss)


def test_a_recomputation_stops_before_the_blocks_last_matmul():
    engine = start(model_of("qwen3"), 0)
    engine.module.gradient_checkpointing_enable({"use_reentrant": False})
    loss = engine(**BATCHES[0]).loss
    with torch.profiler.profile(record_shapes=True) as profile:
        engine.backward(loss)
    begun = [one for one in profile.events() if one.name == "aten::linear" and one.input_shapes[1] == [32, 24]]
    products = [one for one in profile.events() if one.name == "aten::mm" and one.input_shapes[1] == [24, 32]]
    assert len(begun) == 2
    # A product that has run has also resolved its operands.
    stopped = [one for one in products if not any("resolve_conj" in child.name for child in one.cpu_children)]
    assert len(stopped) == 2
