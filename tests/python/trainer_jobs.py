"""Small jobs for transformers' Trainer and TRL on the stand-in for DeepSpeed, and the same in one PyTorch process."""

import os

import pytest
import torch
import torch.distributed as dist
from support import BATCH, assert_close, seeded, train_alone

import drawbar

drawbar.as_deepspeed()

import tokenizers
import transformers as hf
from accelerate.state import AcceleratorState
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

SIZES = {"vocab_size": 37, "hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 2}
LLAMA = hf.LlamaConfig(**SIZES, initializer_range=0.2, use_cache=False)
ROWS = seeded(lambda: torch.randint(3, 37, (5 * BATCH, 8)))
# Each sample has 3 labels at its end, so that the mean over a batch does not depend on how it is shared out.
LENGTHS = seeded(lambda: torch.randint(4, 9, (len(ROWS), 1)))
MASKS = torch.arange(8) < LENGTHS
LABELS = ROWS.masked_fill(~MASKS | (torch.arange(8) < LENGTHS - 3), -100)
COLUMNS = {"input_ids": ROWS * MASKS, "attention_mask": MASKS.long(), "labels": LABELS}
SAMPLES = [{key: rows[index] for key, rows in COLUMNS.items()} for index in range(len(ROWS))]
BATCHES = [{key: rows[first : first + BATCH] for key, rows in COLUMNS.items()} for first in range(0, len(ROWS), BATCH)]
ADAMW = {"lr": 0.01, "eps": 1e-3, "weight_decay": 0.0}  # with that eps, a wrong scale shows


def reset_clients():
    unset_hf_deepspeed_config()
    os.environ.pop("ACCELERATE_USE_DEEPSPEED", None)
    AcceleratorState._reset_state(reset_partial_state=True)


def auto_config(stage, **more):
    batch = ["train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "gradient_clipping"]
    zero = {"stage": stage, "reduce_bucket_size": "auto", "stage3_gather_16bit_weights_on_model_save": True}
    zero["stage3_param_persistence_threshold"] = 0
    return {**dict.fromkeys(batch, "auto"), "bf16": {"enabled": "auto"}, "zero_optimization": zero, **more}


def arguments(folder, config, kind=hf.TrainingArguments, **more):
    options = {
        **{
            "bf16": False,
            "gradient_checkpointing": True,
            "report_to": "none",
            "disable_tqdm": True,
            "logging_steps": 1,
        },
        **{"per_device_train_batch_size": 1, "gradient_accumulation_steps": BATCH // dist.get_world_size()},
        **{"max_steps": 4, "train_sampling_strategy": "sequential", "save_strategy": "no", "max_grad_norm": 0.0},
        **{"per_device_eval_batch_size": BATCH // dist.get_world_size()},
        **{"learning_rate": ADAMW["lr"], "adam_epsilon": ADAMW["eps"], "lr_scheduler_type": "constant"},
    }
    return kind(str(folder / "out"), **options | {"deepspeed": config} | more)


def saved(folder, kind, config):
    model = seeded(lambda: kind.from_config(config))
    model.save_pretrained(folder / "base", is_main_process=dist.get_rank() == 0)
    dist.barrier()
    return model


def logged(trainer, key):
    return [entry[key] for entry in trainer.state.log_history if key in entry]


def train_reference(model, steps=4):
    return train_alone(model, torch.optim.AdamW(model.parameters(), **ADAMW), BATCHES[:steps])


def check_evaluation_and_saving(trainer, reference, folder):
    assert_close(trainer.evaluate()["eval_loss"], reference(**BATCHES[-1]).loss.item())
    trainer.save_model(folder / "tuned")
    dist.barrier()
    unset_hf_deepspeed_config()
    assert_close(hf.AutoModelForCausalLM.from_pretrained(folder / "tuned").state_dict(), reference.state_dict())


def tokenizer():
    words = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"<{number}>": number for number in range(37)}, "<0>"))
    words.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return hf.PreTrainedTokenizerFast(tokenizer_object=words, pad_token="<0>", bos_token="<1>", eos_token="<2>")


def sft_trainer(folder, stage, model=None, **options):
    """Its collator pads each micro-batch, or packs it."""
    datasets, trl = pytest.importorskip("datasets"), pytest.importorskip("trl")
    batch = {"per_device_train_batch_size": BATCH // dist.get_world_size(), "gradient_accumulation_steps": 1}
    args = arguments(folder, auto_config(stage), trl.SFTConfig, shuffle_dataset=False, **batch | options)
    columns = {key: COLUMNS[key][MASKS].split(LENGTHS.flatten().tolist()) for key in ("input_ids", "labels")}
    data = datasets.Dataset.from_dict({key: [row.tolist() for row in rows] for key, rows in columns.items()})
    return trl.SFTTrainer(
        model() if model else str(folder / "base"), args, train_dataset=data, processing_class=tokenizer()
    )
