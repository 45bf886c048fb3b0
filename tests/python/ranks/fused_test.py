"""With "fused_layers", a model of transformers gives what it gives without them in double precision."""

import copy
import inspect
import logging

import peft
import pytest
import torch
import torch.distributed as dist
import transformers as hf
from support import BATCH, assert_close, assert_same_weights, own_share, seeded, sgd, start, train, train_alone

import drawbar

SIZES = {"vocab_size": 37, "hidden_size": 32, "intermediate_size": 24, "num_hidden_layers": 2, "pad_token_id": 0}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 8, "initializer_range": 0.2}
NO_DROPOUT = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
CONFIGS = {
    "llama": hf.LlamaConfig(**SIZES, tie_word_embeddings=True, mlp_bias=True),
    "mistral": hf.MistralConfig(**SIZES, sliding_window=None),
    "mistral with a window": hf.MistralConfig(**SIZES, sliding_window=3),
    "qwen2": hf.Qwen2Config(**SIZES, use_cache=False),
    "qwen3": hf.Qwen3Config(**SIZES),
    "smollm3": hf.SmolLM3Config(**SIZES, no_rope_layer_interval=2, bos_token_id=1, eos_token_id=2),
    "gpt2": hf.GPT2Config(vocab_size=37, n_embd=16, n_layer=2, n_head=2, n_positions=16, **NO_DROPOUT),
}
TOKENS = seeded(lambda: torch.randint(1, 37, (3, BATCH, 9)))
BATCHES = [{"input_ids": rows, "labels": rows} for rows in TOKENS]
PADDING = torch.arange(9) < torch.arange(4, 4 + BATCH)[:, None]
CALLS = {
    "plain": {},
    "padded": {"attention_mask": PADDING.long(), "labels": TOKENS[0].masked_fill(~PADDING, -100)},
    "counted": {"num_items_in_batch": torch.tensor(11), "ignore_index": 5},
    "shifted": {"shift_labels": TOKENS[1], "position_ids": torch.arange(3, 12).expand(BATCH, 9)},
    "packed": {"position_ids": torch.arange(9).remainder(5).expand(BATCH, 9), "use_cache": False},
}


def model_of(family):
    return seeded(lambda: hf.AutoModelForCausalLM.from_config(CONFIGS[family]))


def fused_nodes(loss):
    """How many of backward's nodes are a layer plugin's."""
    seen, waiting = set(), [loss.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [following for following, _ in node.next_functions]
    return sum("Runner" in node.name() for node in seen)


@pytest.mark.parametrize("call", CALLS)
@pytest.mark.parametrize("family", CONFIGS)
def test_loss_logits_cache_and_gradients(family, call):
    inputs = BATCHES[0] | CALLS[call]
    reference = model_of(family).double()
    expected = reference(**inputs)
    expected.loss.backward()
    engine = start(model_of(family), 0, fused_layers=True)
    found = engine(**inputs)
    if call == "plain" and "window" not in family:
        # A layer has 7 linear ones, 2 norms, SwiGLU, and attention in 2; GPT-2's has 4, 2, GELU and 1.
        assert fused_nodes(found.loss) == 2 + 2 * {"gpt2": 8, "qwen3": 14}.get(family, 12)
    assert found.logits.values_or_none is None
    assert_close(found.loss, expected.loss, 2e-5)
    assert_close(found.logits.softmax(2), expected.logits.softmax(2), 1e-5)
    if expected.past_key_values is not None:
        assert_close(found.past_key_values.layers[0].keys, expected.past_key_values.layers[0].keys, 1e-5)
    engine.backward(found.loss)
    for own, theirs in zip(engine.parameters(), reference.parameters(), strict=True):
        assert_close(drawbar.safe_get_full_grad(own), theirs.grad, 2e-5)


@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize("way", ["plain", "lora", "checkpointed"])
def test_training_and_generating(way, stage):
    def make_model():
        model = model_of("llama")
        if way == "checkpointed":
            model.gradient_checkpointing_enable()
        lora = peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
        return seeded(lambda: peft.get_peft_model(model, lora)) if way == "lora" else model

    reference = make_model()
    expected = train_alone(reference, sgd(p for p in reference.parameters() if p.requires_grad), BATCHES)
    engine = start(make_model(), stage, fused_layers=True)
    assert_close(train(engine, BATCHES), expected)
    assert_same_weights(engine, reference)
    prompt = {"input_ids": TOKENS[0, :2, :4], "max_new_tokens": 4, "min_new_tokens": 4}
    assert engine.eval().generate(**prompt).equal(reference.eval().generate(**prompt))


def test_hooks_signatures_copies_and_patches_stay(caplog):
    model = model_of("llama")
    layer = model.model.layers[0]
    called = []
    watched = [layer.mlp.act_fn, layer.post_attention_layernorm, layer.self_attn.k_proj, model.lm_head]
    for module in watched:
        module.register_forward_hook(lambda module, *_: called.append(module))
    layer.mlp.up_proj.forward = lambda x: x.new_ones(*x.shape[:2], 24)
    expected, signature = model(**BATCHES[0]).loss, inspect.signature(model.forward)
    order = called.copy()
    logging.getLogger("drawbar").addHandler(caplog.handler)
    engine = start(model, 2, fused_layers=True)
    logging.getLogger("drawbar").removeHandler(caplog.handler)
    called.clear()
    assert_close(engine(**BATCHES[0]).loss, expected, 1e-5)
    assert called == order
    assert inspect.signature(model.forward) == signature
    assert ("14 linear" in caplog.text) == (dist.get_rank() == 0)

    twin = copy.deepcopy(model)
    twin.model.norm.weight.data.zero_()
    assert_close(twin(**BATCHES[0]).loss, torch.tensor(37.0).log())


def test_logits_from_before_a_step_are_refused():
    engine = start(model_of("llama"), 2, fused_layers=True)
    output = engine(**own_share(BATCHES[0]))
    engine.backward(output.loss)
    engine.step()
    with pytest.raises(drawbar.Error, match="use them before the step"):
        output.logits.argmax()
