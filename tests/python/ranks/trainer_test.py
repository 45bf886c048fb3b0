"""transformers' Trainer, Accelerate, peft and TRL, on the stand-in for DeepSpeed, match one PyTorch process.

The jobs are written as for GPUs, and are like real ones: a loaded model with an untied head, padded batches, and
gradient checkpointing.
"""

import math

import pytest
import torch
import torch.distributed as dist
from support import (
    BATCH,
    SGD,
    SGD_ARGUMENTS,
    Regression,
    assert_close,
    assert_same_weights,
    fused_report,
    regression_batches,
    savings,
    seeded,
    sgd,
    train_alone,
)
from trainer_jobs import (
    ADAMW,
    BATCHES,
    LABELS,
    LLAMA,
    ROWS,
    SAMPLES,
    arguments,
    auto_config,
    check_evaluation_and_saving,
    logged,
    saved,
    sft_trainer,
    tokenizer,
    train_reference,
)

import drawbar

drawbar.as_deepspeed()

import accelerate
import datasets
import peft
import transformers as hf
import trl
from accelerate.utils import DummyOptim, DummyScheduler
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

T5 = hf.T5Config(vocab_size=37, d_model=16, d_kv=8, d_ff=24, num_layers=2, num_heads=2, dropout_rate=0.0)
T5.decoder_start_token_id = 0
ALL_FUSED = "ran fused: 2 attention, {} linear, 1 loss head, 5 RMSNorm, 2 SwiGLU"
PADDING, ROWS_WITHOUT_LABEL = "skipped the padding", "skipped the head's rows without a label"


@pytest.mark.parametrize("stage", [0, 1, 2, 3])
def test_trainer_trains_evaluates_resumes_and_saves(stage, shared_folder):
    reference = saved(shared_folder, hf.AutoModelForCausalLM, LLAMA)
    expected = train_reference(reference)
    optimizer = {
        "optimizer": {"type": "AdamW", "params": dict.fromkeys(["lr", "betas", "eps", "weight_decay"], "auto")}
    }

    def make_trainer(steps):
        config = auto_config(stage, **optimizer if stage % 2 else {})
        args = arguments(shared_folder, config, max_steps=steps, save_strategy="steps", save_steps=2)
        model = hf.AutoModelForCausalLM.from_pretrained(shared_folder / "base")
        assert hasattr(model.lm_head.weight, "ds_tensor") == (stage == 3)
        return hf.Trainer(model, args, train_dataset=SAMPLES, eval_dataset=SAMPLES[-BATCH:])

    make_trainer(2).train()
    trainer = make_trainer(4)
    trainer.train(resume_from_checkpoint=True)
    assert trainer.model_wrapped.zero_optimization_stage() == stage
    assert ("Sharded" in repr(trainer.model.lm_head.weight)) == (stage == 3)
    assert fused_report(trainer.model_wrapped) == ALL_FUSED.format(15)
    assert savings(trainer.model_wrapped).startswith(f"{PADDING}; {ROWS_WITHOUT_LABEL}")
    assert_close(logged(trainer, "loss"), expected)
    check_evaluation_and_saving(trainer, reference, shared_folder)


@pytest.mark.parametrize("stage", [2, 3])
def test_the_best_adapter_is_loaded_at_the_end(stage, shared_folder):
    def with_lora(model):
        return seeded(lambda: peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["v_proj"])))

    reference = with_lora(saved(shared_folder, hf.AutoModelForCausalLM, LLAMA))
    train_reference(reference, steps=1)
    each_step = {"eval_strategy": "steps", "eval_steps": 1, "save_strategy": "steps", "save_steps": 1}
    best = {"load_best_model_at_end": True, "metric_for_best_model": "age", "greater_is_better": False}
    args = arguments(shared_folder, auto_config(stage), **each_step, **best)
    model = with_lora(hf.AutoModelForCausalLM.from_pretrained(shared_folder / "base"))
    data = {"train_dataset": SAMPLES, "eval_dataset": SAMPLES[:BATCH]}
    trainer = hf.Trainer(model, args, compute_metrics=lambda _: {"age": trainer.state.global_step}, **data)
    trainer.train()
    assert_same_weights(trainer.model_wrapped, reference)


def test_seq2seq_trainer_generates_at_stage_3(shared_folder):
    reference = saved(shared_folder, hf.AutoModelForSeq2SeqLM, T5)
    expected = train_reference(reference)
    generation = {"predict_with_generate": True, "generation_max_length": 6}
    args = arguments(shared_folder, auto_config(3), hf.Seq2SeqTrainingArguments, **generation)
    trainer = hf.Seq2SeqTrainer(
        hf.AutoModelForSeq2SeqLM.from_pretrained(shared_folder / "base"), args, train_dataset=SAMPLES
    )
    trainer.model_accepts_loss_kwargs = False  # T5 takes the count of tokens, and ignores it
    trainer.train()
    assert_close(logged(trainer, "loss"), expected)
    predicted = trainer.predict(SAMPLES[:BATCH]).predictions
    unset_hf_deepspeed_config()
    prompts = {key: BATCHES[0][key] for key in ("input_ids", "attention_mask")}
    assert predicted[:, :6].tolist() == reference.eval().generate(**prompts, max_length=6).tolist()


def test_accelerate_with_dummies_and_a_second_model():
    def plugin(stage, **more):
        config = {"train_micro_batch_size_per_gpu": BATCH // dist.get_world_size(), "gradient_clipping": 0}
        return accelerate.DeepSpeedPlugin(config | {"zero_optimization": {"stage": stage}} | more)

    reference = seeded(Regression)
    optimizer = torch.optim.AdamW(reference.parameters(), **ADAMW)
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: min(1, max(0, step - 1) / 2))
    train_alone(reference, optimizer, regression_batches(), schedule)

    warmup = {"warmup_min_lr": "auto", "warmup_max_lr": "auto", "warmup_num_steps": "auto", "warmup_type": "linear"}
    blocks = {
        "optimizer": {"type": "AdamW", "params": ADAMW | {"lr": "auto"}},
        "scheduler": {"type": "WarmupLR", "params": warmup},
    }
    accelerator = accelerate.Accelerator(deepspeed_plugins={"student": plugin(2, **blocks), "teacher": plugin(3)})
    model = seeded(Regression)
    dummy = DummyOptim(model.parameters(), lr=ADAMW["lr"])
    model, *_ = accelerator.prepare(model, dummy, DummyScheduler(dummy, warmup_num_steps=2))
    accelerator.state.select_deepspeed_plugin("teacher")
    teacher = accelerator.prepare(seeded(Regression, 3))
    for batch in regression_batches():
        assert_close(teacher(**batch), seeded(Regression, 3)(**batch))
        own = {key: value.chunk(dist.get_world_size())[dist.get_rank()] for key, value in batch.items()}
        accelerator.backward(model(**own))
    assert_same_weights(model, reference)


def test_a_wrong_count_of_ranks_is_refused(shared_folder):
    saved(shared_folder, hf.AutoModelForCausalLM, LLAMA)
    args = arguments(shared_folder, auto_config(2))
    trainer = hf.Trainer(hf.AutoModelForCausalLM.from_pretrained(shared_folder / "base"), args, train_dataset=SAMPLES)
    accelerate.PartialState._shared_state["num_processes"] = 7
    with pytest.raises(drawbar.InputError, match="but Accelerate counts 7, so ranks would train on the same batches"):
        trainer.train()


@pytest.mark.parametrize(
    ("stage", "options"),
    [
        (2, {}),
        (3, {}),
        (3, {"padding_free": True, "max_length": None}),
        (3, {"gradient_checkpointing_kwargs": {"use_reentrant": True}}),
    ],
)
def test_trl_sft_runs_fused(stage, options, shared_folder):
    reference = saved(shared_folder, hf.AutoModelForCausalLM, LLAMA)
    is_labelled = LABELS[:BATCH, 1:] != -100
    first = torch.distributions.Categorical(logits=reference(**BATCHES[0]).logits[:, :-1][is_labelled])
    expected = train_reference(reference)
    trainer = sft_trainer(shared_folder, stage, **options)
    trainer.train()
    assert fused_report(trainer.model_wrapped) == ALL_FUSED.format(14)
    assert savings(trainer.model_wrapped) == f"{PADDING}; " * ("padding_free" not in options) + ROWS_WITHOUT_LABEL
    assert_close(logged(trainer, "loss"), expected)
    assert_close(logged(trainer, "entropy")[0], first.entropy().mean().item())
    assert_same_weights(trainer.model_wrapped, reference)
    with trl.models.unwrap_model_for_generation(trainer.model_wrapped, trainer.accelerator) as whole:
        assert whole.model.layers[0].mlp.up_proj.weight.isfinite().all()


def test_trl_trains_in_bf16_as_it_does_by_default(shared_folder):
    expected = train_reference(saved(shared_folder, hf.AutoModelForCausalLM, LLAMA))
    trainer = sft_trainer(shared_folder, 3, bf16=None, tf32=True)
    trainer.train()
    assert trainer.model.lm_head.weight.dtype == torch.bfloat16
    assert fused_report(trainer.model_wrapped) == ALL_FUSED.format(14)
    assert_close(logged(trainer, "loss"), expected, 0.05)


@pytest.mark.parametrize("temperature", [1.0, 0.5])
def test_trls_head_gives_the_same_fused_and_unfused(temperature):
    def results(model):
        output = model(**BATCHES[0] | {"labels": labels}, fused_lm_head=True)
        assert output.is_top1.any()
        return dict(output), torch.autograd.grad(output.loss + output.entropy.sum(), list(model.parameters()))

    model, reference = (seeded(lambda: hf.AutoModelForCausalLM.from_config(LLAMA)) for _ in range(2))
    labels = LABELS[:BATCH].clone()
    labels[0, 1:] = reference(**BATCHES[0]).logits[0, :-1].argmax(1)
    for one in model, reference:
        trl.trainer.add_fused_lm_head(one, temperature, outputs=("log_probs", "entropy", "mean_logits", "is_top1"))
    engine = drawbar.initialize(model=model, config={"train_batch_size": BATCH, "optimizer": SGD})[0]
    assert_close(results(engine), results(reference), 2e-5)
    assert ("1 loss head (a bias, scale or cap" in fused_report(engine)) == (temperature != 1)
    assert (ROWS_WITHOUT_LABEL in savings(engine)) == (temperature == 1)
    assert_close(results(torch.compile(model, backend="eager")), results(reference), 2e-5)


def test_trl_dpo_at_stage_3(shared_folder):
    def log_probability(model, columns):
        rows = torch.cat([ROWS[:, :2], ROWS[:, columns], torch.full((len(ROWS), 1), 2)], 1)
        return model(rows).logits[:, 1:-1].log_softmax(2).gather(2, rows[:, 2:, None]).sum((1, 2))

    def margin(model):
        return log_probability(model, slice(2, 5)) - log_probability(model, slice(5, 7))

    reference = saved(shared_folder, hf.AutoModelForCausalLM, LLAMA)
    first = margin(reference).detach()
    optimizer, expected = sgd(reference.parameters()), []
    for step in range(4):
        optimizer.zero_grad()
        loss = -torch.nn.functional.logsigmoid(0.1 * (margin(reference) - first)).split(BATCH)[step].mean()
        loss.backward()
        optimizer.step()
        expected.append(loss.item())
    assert abs(expected[-1] - math.log(2)) > 1e-3

    parts = {"prompt": ROWS[:, :2], "chosen": ROWS[:, 2:5], "rejected": ROWS[:, 5:7]}
    texts = {key: ["".join(f" <{token}>" for token in row) for row in rows.tolist()] for key, rows in parts.items()}
    args = arguments(shared_folder, auto_config(3, optimizer=SGD), trl.DPOConfig, **SGD_ARGUMENTS)
    model = hf.AutoModelForCausalLM.from_pretrained(shared_folder / "base")
    data = datasets.Dataset.from_dict(texts)
    trainer = trl.DPOTrainer(model, None, args, train_dataset=data, processing_class=tokenizer())
    trainer.train()
    assert_close(logged(trainer, "loss"), expected)
    assert fused_report(trainer.model_wrapped) == ALL_FUSED.format(14)
    assert savings(trainer.model_wrapped) == f"{PADDING}; {ROWS_WITHOUT_LABEL}"
