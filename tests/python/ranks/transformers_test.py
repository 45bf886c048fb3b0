"""Unmodified models of transformers give one PyTorch process's results."""

import peft
import pytest
import torch
import torch.distributed as dist
import transformers as hf
from support import (
    BATCH,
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

import drawbar

SIZES = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
TEXT = {**SIZES, "vocab_size": 37}
NO_DROPOUT = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}


def llama():
    return hf.LlamaForCausalLM(
        hf.LlamaConfig(**TEXT, num_key_value_heads=1, tie_word_embeddings=True, initializer_range=0.2)
    )


def gpt2():
    dropout = {"resid_pdrop": 0.0, "embd_pdrop": 0.0, "attn_pdrop": 0.0}
    return hf.GPT2LMHeadModel(hf.GPT2Config(vocab_size=37, n_embd=16, n_layer=2, n_head=2, n_positions=16, **dropout))


def t5():
    config = hf.T5Config(vocab_size=37, d_model=16, d_kv=8, d_ff=24, num_layers=3, num_heads=2, dropout_rate=0.0)
    config.decoder_start_token_id = 0
    return hf.T5ForConditionalGeneration(config)


def bart():
    sizes = {
        f"{side}_{key}": value
        for side in ("encoder", "decoder")
        for key, value in {"layers": 2, "attention_heads": 2, "ffn_dim": 24}.items()
    }
    return hf.BartForConditionalGeneration(
        hf.BartConfig(vocab_size=37, d_model=16, max_position_embeddings=16, dropout=0.0, **sizes)
    )


def text_batches():
    return [{"input_ids": rows, "labels": rows} for rows in seeded(lambda: torch.randint(3, 37, (3, BATCH, 9)), 1)]


def image_batches():
    images = seeded(lambda: torch.randn(3, BATCH, 3, 16, 16), 1)
    return [{"pixel_values": pixels, "labels": torch.arange(BATCH) % 2} for pixels in images]


ARCHITECTURES = {
    "llama": (llama, text_batches),
    "gpt2": (gpt2, text_batches),
    "t5": (t5, text_batches),
    "bart": (bart, text_batches),
    "bert": (lambda: hf.BertForMaskedLM(hf.BertConfig(**TEXT, **NO_DROPOUT, max_position_embeddings=16)), text_batches),
    "mixtral": (
        lambda: hf.MixtralForCausalLM(hf.MixtralConfig(**TEXT, num_key_value_heads=1, num_local_experts=4)),
        text_batches,
    ),
    "mamba": (
        lambda: hf.MambaForCausalLM(hf.MambaConfig(vocab_size=37, hidden_size=16, state_size=4, num_hidden_layers=2)),
        text_batches,
    ),
    "vit": (lambda: hf.ViTForImageClassification(hf.ViTConfig(**SIZES, image_size=16, patch_size=8)), image_batches),
    "convnext": (
        lambda: hf.ConvNextForImageClassification(hf.ConvNextConfig(num_stages=2, hidden_sizes=[8, 12], depths=[1, 2])),
        image_batches,
    ),
}


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_architecture(name, stage):
    make, batches = ARCHITECTURES[name]
    engine, _ = check_against_one_process(make, batches(), stage)
    assert any("Sharded" in type(p).__name__ for p in engine.parameters()) == (stage == 3)


@pytest.mark.parametrize("stage", [1, 3])
@pytest.mark.parametrize("is_reentrant", [False, True])
@pytest.mark.parametrize("make", [llama, t5])
def test_gradient_checkpointing(make, is_reentrant, stage):
    def checkpointed():
        model = make()
        model.gradient_checkpointing_enable({"use_reentrant": is_reentrant})
        return model

    check_against_one_process(checkpointed, text_batches(), stage)


@pytest.mark.parametrize("stage", [1, 3])
@pytest.mark.parametrize("compute", ["native", "fp32"])
@pytest.mark.parametrize("precision", ["bf16", "fp16"])
@pytest.mark.parametrize("name", ["llama", "convnext"])
def test_16_bits_stay_near_fp32(name, precision, compute, stage):
    make, batches = ARCHITECTURES[name]
    reference = seeded(make)
    expected = train_alone(reference, sgd(reference.parameters()), batches())
    params = {"compute": compute} | ({"initial_scale_power": 6} if precision == "fp16" else {})
    engine = start(seeded(make), stage, precision={"type": precision, "params": params})
    assert_close(train(engine, batches()), expected, 0.03)
    assert engine.skipped_steps == 0


@pytest.mark.parametrize("stage", STAGES)
@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_lora_keeps_fp32_adapters_on_a_bf16_base(precision, stage):
    def adapted():
        return peft.get_peft_model(
            llama().bfloat16(), peft.LoraConfig(r=2, target_modules="all-linear", init_lora_weights=False)
        )

    reference = seeded(adapted)

    ranks = dist.get_world_size()

    # So that bf16 rounds alike, this too takes each rank's rows by themselves, and divides after the backward.
    def sum_over_shares(input_ids, labels):
        return sum(reference(input_ids=rows, labels=rows).loss for rows in input_ids.chunk(ranks))

    for parameter in reference.parameters():
        if parameter.requires_grad:
            parameter.register_hook(lambda gradient: gradient / ranks)
    optimizer = sgd(reference.parameters())
    engine = start(
        seeded(adapted),
        stage,
        precision={"type": precision, "params": {"compute": "native"} if precision == "bf16" else {}},
        fused_layers=False,  # they round to bf16 less often than the reference does
    )
    assert {(p.requires_grad, p.dtype) for p in engine.parameters()} == {(True, torch.float32), (False, torch.bfloat16)}
    for batch in text_batches():
        assert_close(train(engine, [batch])[0], train_alone(sum_over_shares, optimizer, [batch])[0] / ranks, 1e-6)
        # An adapter's last bit can turn a rounding to bf16, so both go on from the same weights.
        for own, other in zip(engine.parameters(), reference.parameters(), strict=True):
            if own.requires_grad:
                weight = drawbar.safe_get_full_fp32_param(own)
                assert_close(weight, other.detach(), 1e-6)
                other.data.copy_(weight)
    assert_same_weights(engine, reference)


@pytest.mark.parametrize("stage", [2, 3])
def test_generating_and_evaluating_between_steps(stage):
    engine, reference = check_against_one_process(llama, text_batches(), stage)
    batch = text_batches()[0]
    # Each rank stops at another time.
    prompt, options = batch["input_ids"][:1, :3], {"max_new_tokens": 2 + dist.get_rank(), "do_sample": False}
    assert torch.equal(engine.generate(prompt, **options), reference.generate(prompt, **options))
    with torch.inference_mode():
        assert_close(engine(**batch).loss, reference(**batch).loss)
    assert_close(train(engine, [batch]), [reference(**batch).loss.item()])


def test_transformers_loads_the_full_weights(shared_folder):
    engine, reference = check_against_one_process(llama, text_batches(), 3)
    if (state := engine.full_state_dict()) is not None:
        engine.save_pretrained(shared_folder, state_dict=state)
        assert_close(hf.AutoModelForCausalLM.from_pretrained(shared_folder).state_dict(), reference.state_dict())


@pytest.mark.parametrize("way", ["on all ranks", "as Accelerate", "on rank 0", "after Trainer", "an adapter"])
def test_save_pretrained_writes_the_sharded_weights(way, shared_folder):
    def make():
        lora = peft.LoraConfig(r=1, target_modules=["q_proj"], init_lora_weights=False)
        return peft.get_peft_model(llama(), lora) if way == "an adapter" else llama()

    engine, is_first = start(seeded(make), 3), dist.get_rank() == 0
    folder = shared_folder / str(dist.get_rank() if way == "an adapter" else 0)
    state = engine._zero3_consolidated_16bit_state_dict() if way != "on all ranks" else None
    if way == "as Accelerate":
        engine.module.save_pretrained(folder, is_main_process=is_first, state_dict=state)
    elif is_first or way != "on rank 0":
        del state
        engine.module.save_pretrained(folder)
    dist.barrier()
    if way == "an adapter":
        assert_close(peft.load_peft_weights(str(folder), "cpu"), peft.get_peft_model_state_dict(seeded(make)), 0)
    else:
        assert_close(hf.LlamaForCausalLM.from_pretrained(folder).state_dict(), seeded(make).state_dict(), 0)
