"""A mesh through the calls that Trainer, TRL and Accelerate make for DeepSpeed, and under `drawbar verify`."""

import copy
import functools

import pytest
import torch
import torch.distributed as dist
import torch.distributed.nn.functional as differentiable
from mesh_jobs import ROWS, TOLERANCE, WAYS, assert_weights, batches, make, micro_batches, start, train, train_alone
from support import SGD, SGD_ARGUMENTS, assert_close
from torch.utils.data import DataLoader
from trainer_jobs import arguments, auto_config, hf, logged, reset_clients, tokenizer
from verifying import verdict_of

import drawbar

drawbar.as_deepspeed()

import accelerate
import datasets
import deepspeed
import peft
import trl
from deepspeed.module_inject.layers import GatherReplacedLayerParams
from deepspeed.runtime.sequence_parallel.ulysses_sp import UlyssesSPAttentionHF, UlyssesSPDataLoaderAdapter
from deepspeed.utils import groups

# Each row has one label, so the mean over a batch does not depend on how it is shared out.
GIVEN = [one | {"labels": one["labels"].masked_fill(torch.arange(11) != 7, -100)} for one in batches()]
SAMPLES = [
    {key: rows[index] for key, rows in one.items() if key != "use_cache"} for one in GIVEN for index in range(ROWS)
]


def trainer_for(folder, ways, stage, kind=hf.Trainer, adapts=None, **more):
    """The way "ulysses" is Accelerate's own setting for sequence parallelism."""
    config = auto_config(
        stage, optimizer=SGD, **{key: value for way in ways for key, value in WAYS.get(way, {}).items()}
    )
    config["zero_optimization"]["stage3_gather_16bit_weights_on_model_save"] = stage == 3
    sharers = 2 ** len({"sequence", "ulysses", "tensor"}.intersection(ways))
    more |= {
        "per_device_train_batch_size": sharers,
        "gradient_accumulation_steps": 2,
        "max_steps": 3,
        "max_grad_norm": 0.5,
    }
    if "ulysses" in ways:
        more["parallelism_config"] = accelerate.ParallelismConfig(sp_backend="deepspeed", sp_size=2)
    is_trl = kind is trl.SFTTrainer
    more |= {"shuffle_dataset": False} if is_trl else {}
    args = arguments(folder, config, trl.SFTConfig if is_trl else hf.TrainingArguments, **SGD_ARGUMENTS, **more)
    model = hf.AutoModelForCausalLM.from_pretrained(folder / "base")
    if not is_trl:
        return kind(model, args, train_dataset=SAMPLES)
    rows = [{key: one[key][one["attention_mask"] == 1].tolist() for key in ("input_ids", "labels")} for one in SAMPLES]
    return kind(
        model, args, train_dataset=datasets.Dataset.from_list(rows), processing_class=tokenizer(), peft_config=adapts
    )


def saved(folder, family):
    model = make(family)
    model.save_pretrained(folder / "base", is_main_process=dist.get_rank() == 0)
    dist.barrier()
    return model


@pytest.mark.parametrize(
    ("kind", "family", "ways", "stage"),
    [
        (hf.Trainer, "llama", ["tensor"], 3),
        (hf.Trainer, "llama", ["ulysses"], 2),
        (hf.Trainer, "llama", ["ulysses"], 3),
        (hf.Trainer, "qwen3_moe", ["ulysses", "tensor"], 0),
        (hf.Trainer, "qwen3_moe", ["sequence", "expert"], 3),
        (trl.SFTTrainer, "llama", ["ulysses"], 1),
        (trl.SFTTrainer, "llama", ["tensor", "sequence"], 2),
        (trl.SFTTrainer, "deepseek", ["expert"], 1),
    ],
)
def test_a_trainer_has_the_figures_and_saves_the_model_of_one_process(shared_folder, kind, family, ways, stage):
    reference = saved(shared_folder, family)
    expected = train_alone(reference, GIVEN, 1)
    trainer = trainer_for(shared_folder, ways, stage, kind)
    trainer.train()
    figures = list(map(list, zip(logged(trainer, "loss"), logged(trainer, "grad_norm"), strict=True)))
    torch.testing.assert_close(figures, expected, rtol=TOLERANCE, atol=0)
    trainer.save_model(shared_folder / "tuned")
    dist.barrier()
    reset_clients()
    assert_close(
        hf.AutoModelForCausalLM.from_pretrained(shared_folder / "tuned").state_dict(), reference.state_dict(), TOLERANCE
    )


def test_trl_saves_a_whole_adapter(shared_folder):
    base = saved(shared_folder, "llama")
    trainer = trainer_for(
        shared_folder, ["tensor"], 2, trl.SFTTrainer, peft.LoraConfig(r=2, target_modules="all-linear")
    )
    reference = [copy.deepcopy(trainer.model.state_dict())]
    dist.broadcast_object_list(reference)
    alone = peft.get_peft_model(copy.deepcopy(base), peft.LoraConfig(r=2, target_modules="all-linear"))
    alone.load_state_dict(reference[0])
    train_alone(alone, GIVEN, 1)
    trainer.train()
    trainer.save_model(shared_folder / "tuned")
    dist.barrier()
    assert_close(
        peft.PeftModel.from_pretrained(base, shared_folder / "tuned").state_dict(), alone.state_dict(), TOLERANCE
    )


@pytest.mark.parametrize("ways", [["ulysses"], ["tensor", "expert"]])
def test_trainer_resumes_within_an_epoch(shared_folder, ways):
    reference = saved(shared_folder, "qwen3_moe")
    train_alone(reference, GIVEN, 1)
    trainer_for(shared_folder, ways, 1, save_strategy="steps", save_steps=2).train()
    reset_clients()
    trainer = trainer_for(shared_folder, ways, 1)
    trainer.train(str(shared_folder / "out/checkpoint-2"))
    assert_weights(trainer.deepspeed, reference.state_dict())


def step_on_pieces(engine, batch, gathers_losses):
    """DeepSpeed's users write the loss in both of these ways."""
    group, count = groups._get_sequence_parallel_group(), (batch["shift_labels"] != -100).sum()
    dist.all_reduce(total := count.clone(), group=group)
    share = engine(**batch, labels=batch["shift_labels"]).loss.nan_to_num() * count / total
    engine.backward(differentiable.all_reduce(share, group=group) if gathers_losses else share)
    engine.step()


def start_on_pieces(model, stage, given):
    mpu = UlyssesSPAttentionHF.register_with_transformers(model, "sdpa", 2, 2)
    config = {"train_batch_size": ROWS, "gradient_accumulation_steps": 2, "gradient_clipping": 0.5, "optimizer": SGD}
    engine = deepspeed.initialize(model=model, mpu=mpu, config=config | {"zero_optimization": {"stage": stage}})[0]
    own = DataLoader([micro_batches(batch, 4)[dist.get_rank()] for batch in given], batch_size=None)
    place = mpu.get_sequence_parallel_rank(), mpu.get_sequence_parallel_group(), 2
    return engine, UlyssesSPDataLoaderAdapter(own, *place, engine.device)


@pytest.mark.parametrize("layout", ["padded", "packed"])
@pytest.mark.parametrize(("stage", "gathers_losses"), [(2, True), (2, False), (3, True), (3, False)])
def test_a_loop_that_cuts_its_own_pieces(stage, gathers_losses, layout):
    engine, loader = start_on_pieces(make("mixtral"), stage, batches(layout))
    for batch in loader:
        step_on_pieces(engine, batch, gathers_losses)
    train_alone(reference := make("mixtral"), batches(layout), 4)
    assert_weights(engine, reference.state_dict())


def test_tp_model_init_and_parameters_that_are_whole_for_a_time():
    engine, reference = start(deepspeed.tp_model_init(make("llama"), 2, torch.float32), [], 3), make("llama")
    assert (engine.mp_world_size, groups.get_tensor_model_parallel_rank()) == (2, dist.get_rank() % 2)
    with GatherReplacedLayerParams(engine.parameters(), engine.module), torch.no_grad():
        assert_close(engine.module.state_dict(), reference.state_dict(), 0)
        for model in engine, reference:
            model.model.layers[0].mlp.down_proj.weight.mul_(torch.arange(24) / 12)
    assert_close(train(engine, batches()), train_alone(reference, batches(), 2), 1e-4)


def job_by_keys():
    train(start(make("mixtral"), list(WAYS), 3, optimizer={"type": "AdamW"}), 2 * batches())


def job_on_pieces(gathers_losses):
    engine, loader = start_on_pieces(make("mixtral"), 2, 2 * batches())
    for batch in loader:
        step_on_pieces(engine, batch, gathers_losses)


@pytest.mark.parametrize(
    "job", [job_by_keys, functools.partial(job_on_pieces, True), functools.partial(job_on_pieces, False)]
)
def test_verify_passes_a_sound_job_and_finds_a_wrong_exchange(job, monkeypatch):
    assert verdict_of(job).fault is None
    to_tokens = drawbar._C.Axis.to_tokens

    def with_half_its_gradient(axis, heads, lengths):
        return to_tokens(axis, heads.detach().lerp(heads, 0.5), lengths)

    monkeypatch.setattr(drawbar._C.Axis, "to_tokens", with_half_its_gradient)
    assert verdict_of(job).fault.check == "gradient"
