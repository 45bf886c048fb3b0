"""Trainer's checkpoints survive a kill at any moment, and the commands list and export them."""

import shutil
import subprocess

import torch
import torch.distributed as dist
from processes import PACKAGE
from support import assert_close, on_first_rank
from trainer_jobs import (
    LLAMA,
    ROWS,
    SAMPLES,
    arguments,
    auto_config,
    logged,
    reset_clients,
    saved,
    tokenizer,
    train_reference,
)

import drawbar

drawbar.as_deepspeed()

import accelerate
import peft
import transformers as hf

TIED = hf.LlamaConfig(**LLAMA.to_diff_dict() | {"tie_word_embeddings": True})


def drawbar_command(*words):
    return subprocess.run([PACKAGE / "bin/drawbar", *map(str, words)], capture_output=True, text=True, check=False)


def trainer_for(folder, config, adapter=None, **more):
    reset_clients()
    args = arguments(folder, config, save_strategy="steps", save_steps=1, **more)
    model = hf.AutoModelForCausalLM.from_pretrained(folder / "base")
    words = tokenizer()
    words.chat_template = {"default": "{{ messages }}", "tools": "{{ tools }}"}
    return hf.Trainer(
        peft.get_peft_model(model, adapter) if adapter else model,
        args,
        torch.utils.data.default_collate,
        SAMPLES,
        processing_class=words,
    )


def test_with_decoupled_saves_trainer_deletes_a_checkpoint_only_when_a_later_one_is_whole(shared_folder):
    expected = train_reference(saved(shared_folder, hf.AutoModelForCausalLM, TIED))
    out, config = shared_folder / "out", auto_config(2, checkpoint={"writer": {"decoupled": True}})
    kept = []

    class Watcher(hf.TrainerCallback):
        def on_save(self, args, state, control, **_):
            dist.barrier()
            kept.append(sorted(folder.name[-1] for folder in out.glob("checkpoint-*")))
            if state.global_step == 3:
                on_first_rank(lambda: shutil.copytree(out / "checkpoint-2", shared_folder / "killed/checkpoint-2"))
            dist.barrier()

    trainer = trainer_for(shared_folder, config, save_total_limit=1)
    trainer.add_callback(Watcher())
    trainer.train()
    assert kept == [["1"], ["1", "2"], ["2", "3"], ["4"]] and (out / "checkpoint-4/latest").exists()

    def leave_as_kills_would():
        """One has come during the write, and one before Trainer's own state."""
        shutil.copytree(shared_folder / "killed/checkpoint-2", out / "checkpoint-2")
        shutil.copytree(out / "checkpoint-4", out / "checkpoint-3")
        (out / "checkpoint-3/global_step4").rename(out / "checkpoint-3/global_step3.part")
        (out / "checkpoint-3/latest").unlink()
        (out / "checkpoint-4/trainer_state.json").write_text("{")

    on_first_rank(leave_as_kills_would)
    trainer = trainer_for(shared_folder, config)
    trainer.train(resume_from_checkpoint=True)
    assert_close(logged(trainer, "loss"), expected)


def test_accelerates_saves_wait_for_their_files(shared_folder):
    config = {"train_micro_batch_size_per_gpu": 1, "zero_optimization": {"stage": 2}}
    config["checkpoint"] = {"writer": {"decoupled": True}}
    accelerator = accelerate.Accelerator(deepspeed_plugin=accelerate.DeepSpeedPlugin(config))
    model = torch.nn.Linear(2048, 2048)
    accelerator.prepare(model, torch.optim.AdamW(model.parameters()))
    accelerator.save_state(shared_folder)
    assert (shared_folder / "latest").exists()
    assert hf.trainer_utils.get_last_checkpoint(shared_folder / "not-yet-made") is None


def test_the_commands_list_show_and_export_trainers_run(shared_folder):
    reference = saved(shared_folder, hf.AutoModelForCausalLM, TIED)
    train_reference(reference, 2)
    trainer_for(shared_folder, auto_config(3), max_steps=2).train()
    reset_clients()
    out, model = shared_folder / "out", shared_folder / "model"

    def check():
        rows = [line.split() for line in drawbar_command("checkpoints", out).stdout.splitlines()[1:]]
        assert [(row[0], row[2]) for row in rows] == [(f"{n}", f"{out}/checkpoint-{n}/global_step{n}") for n in (1, 2)]
        shown = drawbar_command("checkpoints", out, "--step=1").stdout
        assert all(part in shown for part in ("step: 1\n", "[37,16]", "exp_avg_sq  tied to lm_head", "client state"))
        assert drawbar_command("export", out, model).returncode == 0
        loaded = hf.AutoModelForCausalLM.from_pretrained(model)
        assert_close(loaded.state_dict(), reference.state_dict())
        assert loaded.lm_head.weight is loaded.model.embed_tokens.weight
        assert hf.AutoTokenizer.from_pretrained(model).chat_template.keys() == {"default", "tools"}
        assert drawbar_command("export", out, model, "--dtype=bf16").returncode == 0
        assert hf.AutoModelForCausalLM.from_pretrained(model, dtype="auto").dtype == torch.bfloat16
        assert "no earlier export of this run" in drawbar_command("export", out, shared_folder / "base").stderr
        (out / "checkpoint-3").symlink_to("nowhere")
        refused = drawbar_command("export", out, model)
        assert refused.returncode == 2 and "checkpoint-3: it is a link to nowhere" in refused.stderr

    on_first_rank(check)


def test_lora_resumes_from_deepspeeds_form_which_lacks_trainers_empty_group(shared_folder):
    def lora_trainer():
        adapter = peft.LoraConfig(r=2, target_modules=["q_proj", "up_proj"])
        return trainer_for(shared_folder, auto_config(2), adapter, lr_scheduler_type="linear")

    saved(shared_folder, hf.AutoModelForCausalLM, LLAMA)
    (unbroken := lora_trainer()).train()
    exported = shared_folder / "exported"
    on_first_rank(lambda: drawbar_command("export", shared_folder / "out", exported, "--step=1", "--format=deepspeed"))
    assert len(torch.load(exported / "scheduler.pt")["base_lrs"]) == 1 < len(unbroken.optimizer.param_groups)
    (resumed := lora_trainer()).train(resume_from_checkpoint=str(exported))
    assert_close(logged(resumed, "loss"), logged(unbroken, "loss"), 1e-6)


def test_an_adapters_export_loads_with_peft(shared_folder):
    base = saved(shared_folder, hf.AutoModelForCausalLM, LLAMA)
    adapter = peft.LoraConfig(r=2, target_modules=["q_proj", "up_proj"], modules_to_save=["lm_head"])
    (trainer := trainer_for(shared_folder, auto_config(2), adapter, max_steps=2)).train()
    expected, before = trainer.model.eval()(ROWS).logits, base(ROWS).logits
    reset_clients()

    def check():
        assert drawbar_command("export", shared_folder / "out", shared_folder / "adapter").returncode == 0
        assert_close(peft.PeftModel.from_pretrained(base, shared_folder / "adapter")(ROWS).logits, expected)
        assert (expected - before).abs().max() > 0.01

    on_first_rank(check)
