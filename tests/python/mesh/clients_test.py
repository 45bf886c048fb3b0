"""A mesh through the calls that Trainer, TRL and Accelerate make for DeepSpeed, and under `drawbar verify`."""

import copy
import functools

import pytest
import torch
import torch.distributed as dist
import torch.distributed.nn.functional as differentiable
from mesh_jobs import (
    LENGTH,
    LORA,
    ROWS,
    TOLERANCE,
    WAYS,
    assert_weights,
    batches,
    check,
    make,
    micro_batches,
    start,
    train,
    train_alone,
)
from support import SGD, SGD_ARGUMENTS, assert_close
from torch.utils.data import DataLoader, IterableDataset, default_collate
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
from deepspeed.runtime.utils import move_to_device
from deepspeed.utils import groups

# Each row has one label, so the mean over a batch does not depend on how it is shared out.
GIVEN = [one | {"labels": one["labels"].masked_fill(torch.arange(11) != 7, -100)} for one in batches()]


def samples_in(given):
    return [{key: rows[row] for key, rows in one.items() if key != "use_cache"} for one in given for row in range(ROWS)]


SAMPLES = samples_in(GIVEN)


def trainer_for(folder, ways, stage, kind=hf.Trainer, adapts=None, data=SAMPLES, **more):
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
        return kind(model, args, train_dataset=data)
    rows = [{key: one[key][one["attention_mask"] == 1].tolist() for key in ("input_ids", "labels")} for one in data]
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


@pytest.mark.parametrize(("kind", "way"), [(hf.Trainer, "sequence"), (trl.SFTTrainer, "tensor")])
def test_a_trainer_that_counts_only_its_own_tokens(shared_folder, kind, way):
    norms = [norm for _, norm in train_alone(saved(shared_folder, "llama"), GIVEN, 1)]
    (trainer := trainer_for(shared_folder, [way], 1, kind, average_tokens_across_devices=False)).train()
    torch.testing.assert_close(logged(trainer, "grad_norm"), norms, rtol=TOLERANCE, atol=0)


@pytest.mark.parametrize(
    ("kind", "ways"), [(hf.Trainer, ["ulysses"]), (trl.SFTTrainer, ["ulysses", "tensor"]), (hf.Trainer, ["sequence"])]
)
def test_each_label_of_a_step_weighs_the_same(shared_folder, kind, ways):
    expected = train_alone(saved(shared_folder, "llama"), batches(), 1)
    (trainer := trainer_for(shared_folder, ways, 2, kind, data=samples_in(batches()))).train()
    figures = list(map(list, zip(logged(trainer, "loss"), logged(trainer, "grad_norm"), strict=True)))
    torch.testing.assert_close(figures, expected, rtol=TOLERANCE, atol=0)


def test_a_loss_that_transformers_would_ignore_on_pieces_is_refused(shared_folder):
    saved(shared_folder, "llama")
    with pytest.raises(ValueError, match=r"ignores label_smoothing_factor.*sequence_parallel_size"):
        trainer_for(shared_folder, ["ulysses"], 0, label_smoothing_factor=0.1).train()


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


class Stream(IterableDataset):
    def __iter__(self):
        return iter(SAMPLES)


@pytest.mark.parametrize(("way", "data"), [("sequence", Stream()), ("tensor", SAMPLES)], ids=["stream", "list"])
def test_trainer_takes_and_counts_each_sample_once(shared_folder, way, data):
    reference = saved(shared_folder, "llama")
    train_alone(reference, GIVEN, 1)
    options = {"include_num_input_tokens_seen": "all", "per_device_eval_batch_size": 2}
    (trainer := trainer_for(shared_folder, [way], 1, data=data, **options)).train()
    assert_weights(trainer.deepspeed, reference.state_dict())
    assert trainer.state.num_input_tokens_seen == len(SAMPLES) * LENGTH
    for use_gather_object in False, True:
        gathered = trainer.accelerator.gather_for_metrics(torch.tensor([dist.get_rank() // 2]), use_gather_object)
        assert list(gathered) == [0, 1]
    # Accelerate fills up the last step with a batch for the second group.
    predicted, expected = trainer.predict(SAMPLES[:6]), reference(**default_collate(SAMPLES[:6]))
    labelled = torch.tensor(predicted.predictions)[:, 6]
    assert_close([labelled, predicted.metrics["test_loss"]], [expected.logits[:, 6], expected.loss.item()], TOLERANCE)


PROMPTS = datasets.Dataset.from_dict({"prompt": [f"<{number}> <3>" for number in range(4, 20)]})


def grpo(folder, keys, seen, eval_dataset=None, **more):
    """`seen` gets the prompts and the completions of each generation."""
    options = {"per_device_train_batch_size": 2, "num_generations": 2, "max_completion_length": 4, "max_steps": 1}
    return trl.GRPOTrainer(
        str(folder / "base"),
        lambda prompts, completion_ids, **_: seen.append((prompts, completion_ids)) or list(map(sum, completion_ids)),
        arguments(folder, auto_config(1, optimizer=SGD, **keys), trl.GRPOConfig, **SGD_ARGUMENTS, **options | more),
        PROMPTS,
        eval_dataset,
        processing_class=tokenizer(),
    )


def of_each_group(own):
    dist.all_gather_object(values := [None] * 4, own)
    assert values[0] == values[1] != values[2] == values[3]
    return values[::2]


def test_the_workers_of_a_group_draw_alike(shared_folder):
    saved(shared_folder, "llama")
    trainer = trainer_for(shared_folder, ["sequence"], 0, dataloader_num_workers=1)
    trainer.data_collator = lambda _: torch.rand(1)
    of_each_group(next(iter(trainer.get_train_dataloader())).item())


@pytest.mark.parametrize(("more", "completions"), [({}, 4), ({"generation_batch_size": 8}, 8)])
def test_grpo_samples_alike_within_a_group_and_counts_it_once(shared_folder, more, completions):
    saved(shared_folder, "llama")
    (trainer := grpo(shared_folder, WAYS["tensor"], seen := [], **more)).train()
    (prompts, drawn), (other_prompts, others) = of_each_group(seen[0])
    assert not set(prompts) & set(other_prompts)
    assert len(drawn + others) == completions
    assert logged(trainer, "num_tokens")[0] == sum(2 + len(tokens) for tokens in drawn + others)


def test_grpo_resumes_on_a_mesh_although_each_rank_has_saved_another_seed(shared_folder):
    saved(shared_folder, "llama")
    grpo(shared_folder, {}, [], save_strategy="steps", save_steps=1).train()
    reset_clients()
    grpo(shared_folder, WAYS["tensor"], seen := [], max_steps=2).train(str(shared_folder / "out/checkpoint-1"))
    of_each_group(seen[0])


def test_grpo_refuses_an_evaluation_that_spreads_a_prompt_over_groups(shared_folder):
    saved(shared_folder, "llama")
    with pytest.raises(ValueError, match=r"per_device_eval_batch_size is 2, .* multiple of 4"):
        grpo(shared_folder, WAYS["sequence"], [], PROMPTS, per_device_eval_batch_size=2, num_generations_eval=4)


def test_distillation_samples_alike_within_a_group(shared_folder):
    saved(shared_folder, "llama")
    base, config = str(shared_folder / "base"), auto_config(1, optimizer=SGD, **WAYS["sequence"])
    options = {"per_device_train_batch_size": 2, "max_completion_length": 4, "max_steps": 1}
    args = arguments(shared_folder, config, trl.DistillationConfig, **SGD_ARGUMENTS, **options)
    trl.DistillationTrainer(base, base, args=args, train_dataset=PROMPTS, processing_class=tokenizer()).train()
    of_each_group(torch.rand(1).item())


def test_accelerate_loads_one_random_state_for_a_group(shared_folder):
    config, model = auto_config(1, **WAYS["tensor"]), make("llama")
    accelerator = accelerate.Accelerator(deepspeed_plugin=accelerate.DeepSpeedPlugin(hf_ds_config=config))
    accelerator.prepare(model, torch.optim.SGD(model.parameters()), DataLoader(SAMPLES))
    torch.manual_seed(dist.get_rank())
    accelerator.save_state(shared_folder)
    dist.barrier()
    accelerator.load_state(shared_folder)
    of_each_group(torch.rand(1).item())


@pytest.mark.parametrize("is_dummy", [False, True])
def test_an_accelerate_loop_ends_its_schedule_with_its_data_and_saves(shared_folder, is_dummy):
    """As in Accelerate's examples, the schedule is as long as the loader is before it is shared out."""
    model, loader = make("llama"), DataLoader(SAMPLES, ROWS // 2)
    config, reference = auto_config(2, **WAYS["tensor"]) | {"gradient_clipping": 0.5}, make("llama")
    optimizer = torch.optim.SGD(model.parameters(), **SGD["params"])
    if is_dummy:
        lengths = dict.fromkeys(["warmup_min_lr", "warmup_max_lr", "warmup_num_steps", "total_num_steps"], "auto")
        config["scheduler"] = {"type": "WarmupDecayLR", "params": lengths}
        schedule = accelerate.utils.DummyScheduler(optimizer, len(loader))
    else:
        schedule = hf.get_linear_schedule_with_warmup(optimizer, 0, len(loader))
    accelerator = accelerate.Accelerator(deepspeed_plugin=accelerate.DeepSpeedPlugin(hf_ds_config=config))
    engine, optimizer, loader, schedule = accelerator.prepare(model, optimizer, loader, schedule)
    if is_dummy:
        assert accelerator.deepspeed_config["scheduler"]["params"]["total_num_steps"] == len(loader) == 3
        return
    for batch in loader:
        accelerator.backward(engine(**batch).loss)
        schedule.step()
    alone = torch.optim.SGD(reference.parameters(), **SGD["params"])
    own_schedule = hf.get_linear_schedule_with_warmup(alone, 0, len(GIVEN))
    for batch in GIVEN:
        train_alone(reference, [batch], 1, lambda _: alone)
        own_schedule.step()
    state = accelerator.get_state_dict(engine)
    model.save_pretrained(shared_folder, is_main_process=accelerator.is_main_process, state_dict=state)
    dist.barrier()
    assert_close(type(model).from_pretrained(shared_folder).state_dict(), reference.state_dict(), TOLERANCE)


@pytest.mark.parametrize("stage", [2, 3])
@pytest.mark.parametrize(
    ("family", "way", "adapts"), [("phi3", "tensor", {"target_modules": "all-linear"}), ("qwen3_moe", "expert", LORA)]
)
def test_the_adapter_of_a_cut_model_is_saved_and_merged(shared_folder, family, way, adapts, stage):
    build = functools.partial(make, family, adapts | {"lora_alpha": 2})
    (engine, reference), rows = check(build, [way], stage), GIVEN[0]["input_ids"]
    with GatherReplacedLayerParams(engine.parameters(), engine.module):
        engine.module.save_pretrained(shared_folder / "adapter", is_main_process=dist.get_rank() == 0)
        (merged := engine.module.merge_and_unload()).save_pretrained(shared_folder / "merged")
    dist.barrier()
    adapted = peft.PeftModel.from_pretrained(make(family), shared_folder / "adapter")
    for loaded in merged, adapted, type(merged).from_pretrained(shared_folder / "merged"):
        assert_close(loaded(rows).logits, reference(rows).logits, TOLERANCE)


def step_on_pieces(engine, batch, gathers_losses):
    """DeepSpeed's users write the loss in both of these ways."""
    group, count = groups._get_sequence_parallel_group(), (batch["shift_labels"] != -100).sum()
    dist.all_reduce(total := count.clone(), group=group)
    share = (
        engine(**move_to_device(batch, engine.device), labels=batch["shift_labels"]).loss.nan_to_num() * count / total
    )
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
