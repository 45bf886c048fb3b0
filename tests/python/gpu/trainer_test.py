"""Jobs of transformers' Trainer and of TRL give on a GPU what one PyTorch process gives on the CPU."""

import pytest
import torch
import torch.distributed as dist
from support import BATCH, assert_close, assert_same_weights, savings, seeded
from trainer_jobs import (
    ADAMW,
    LLAMA,
    SAMPLES,
    arguments,
    auto_config,
    check_evaluation_and_saving,
    hf,
    logged,
    saved,
    sft_trainer,
    train_reference,
)
from verifying import verdict_of

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# With torch_adam, no kernel of Drawbar's own takes part.
LIBTORCH_ADAM = {"optimizer": {"type": "AdamW", "params": ADAMW | {"torch_adam": True}}}


@pytest.mark.parametrize(
    ("stage", "optimizer"),
    [(2, LIBTORCH_ADAM), (3, LIBTORCH_ADAM), (3, {})],
    ids=["libtorch-2", "libtorch-3", "usual-3"],
)
def test_trainer_trains_resumes_evaluates_and_saves(stage, optimizer, shared_folder):
    reference = saved(shared_folder, hf.AutoModelForCausalLM, LLAMA)
    expected = train_reference(reference)

    def make_trainer(steps):
        args = arguments(
            shared_folder, auto_config(stage, **optimizer), max_steps=steps, save_strategy="steps", save_steps=2
        )
        model = hf.AutoModelForCausalLM.from_pretrained(shared_folder / "base")
        return hf.Trainer(model, args, train_dataset=SAMPLES, eval_dataset=SAMPLES[-BATCH:])

    make_trainer(2).train()
    trainer = make_trainer(4)
    trainer.train(resume_from_checkpoint=True)
    assert trainer.model_wrapped.device.type == DEVICE
    assert_close(logged(trainer, "loss"), expected)
    assert savings(trainer.model_wrapped) == "skipped the padding; skipped the head's rows without a label"
    check_evaluation_and_saving(trainer, reference, shared_folder)


def test_trainer_trains_and_saves_an_adapter(shared_folder):
    peft = pytest.importorskip("peft")

    def with_lora(model):
        return seeded(lambda: peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["v_proj"])))

    reference = with_lora(saved(shared_folder, hf.AutoModelForCausalLM, LLAMA))
    expected = train_reference(reference)
    args = arguments(shared_folder, auto_config(3))
    trainer = hf.Trainer(
        with_lora(hf.AutoModelForCausalLM.from_pretrained(shared_folder / "base")), args, train_dataset=SAMPLES
    )
    trainer.train()
    assert_close(logged(trainer, "loss"), expected)
    trainer.save_model(shared_folder / "tuned")
    dist.barrier()
    assert_close(peft.load_peft_weights(str(shared_folder / "tuned"), "cpu"), peft.get_peft_model_state_dict(reference))


@pytest.mark.parametrize(("stage", "bf16"), [(2, False), (3, False), (3, True)])
def test_trl_sft(stage, bf16, shared_folder):
    reference = saved(shared_folder, hf.AutoModelForCausalLM, LLAMA)
    expected = train_reference(reference)
    trainer = sft_trainer(shared_folder, stage, bf16=bf16)
    trainer.train()
    assert trainer.model_wrapped.device.type == DEVICE
    assert savings(trainer.model_wrapped).startswith("skipped the padding")
    assert_close(logged(trainer, "loss"), expected, 0.05 if bf16 else 1e-4)
    if not bf16:
        assert_same_weights(trainer.model_wrapped, reference)


@pytest.mark.parametrize("bf16", [False, True])
def test_verify_passes_a_trainer_job(bf16, shared_folder):
    saved(shared_folder, hf.AutoModelForCausalLM, LLAMA)
    args = arguments(shared_folder, auto_config(3), bf16=bf16, max_grad_norm=0.5)
    model = hf.AutoModelForCausalLM.from_pretrained(shared_folder / "base")
    verdict = verdict_of(hf.Trainer(model, args, train_dataset=SAMPLES).train)
    assert verdict.holds and verdict.steps == 3, str(verdict)
