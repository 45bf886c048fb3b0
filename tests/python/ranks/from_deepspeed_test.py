"""Checkpoints that DeepSpeed has written resume on other ranks and stages, as they went on in DeepSpeed itself."""

import os
import shutil
import zipfile
from pathlib import Path

import pytest
import torch
from support import assert_close, on_first_rank

import drawbar
from drawbar._checkpoint import pickles
from drawbar._checkpoint.deepspeed_export import export_for_deepspeed

drawbar.as_deepspeed()

from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint
from programs import deepspeed_job as job

FIXTURES = Path(__file__).parents[2] / "fixtures/deepspeed"
SAVED = sorted(str(file.parent.relative_to(FIXTURES)) for file in FIXTURES.glob("*/*/expected.pt"))


def start(saved, stage):
    return job.start(Path(saved).name, stage, seed=9, ep_size=1)


def expected_of(saved):
    return torch.load(FIXTURES / saved / "expected.pt")


def check_course(saved, records):
    expected = expected_of(saved)["records"]
    assert_close([(one["lr"], one["scale"]) for one in records], [(one["lr"], one["scale"]) for one in expected], 1e-9)
    # In the step that doubles the loss scale, DeepSpeed divides the gradients by the new one, so its last loss is off.
    count, tolerance = (3, 2e-3) if "fp16" in saved else (4, 0.03 if "bf16" in saved else 1e-5)
    assert_close([one["loss"] for one in records[:count]], [one["loss"] for one in expected[:count]], tolerance)


def copy_of(saved, folder):
    on_first_rank(lambda: shutil.copytree(FIXTURES / saved, folder, dirs_exist_ok=True))
    return next(folder.glob("global_step*"))


def contents(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


@pytest.mark.parametrize("stage", [0, 2, 3])
@pytest.mark.parametrize("saved", SAVED)
def test_a_run_goes_on_as_it_did_in_deepspeed(saved, stage):
    engine, expected = start(saved, stage), expected_of(saved)
    folder, client_state = engine.load_checkpoint(FIXTURES / saved)
    assert (Path(folder).parent, client_state) == (FIXTURES / saved, job.CLIENT_STATE)
    assert (engine.global_steps, engine.skipped_steps) == (expected["steps"], int("fp16" in saved))
    if state := expected["state"]:
        keys = [key for key in next(iter(state.values())) if key != "master"]
        assert_close(job.masters_and_state(engine, keys), state, 0)
    check_course(saved, job.train(engine, 4))


@pytest.mark.parametrize("saved", ["0.16.0/3", "0.20.4/1-fp16", "0.19.6/2-rms"])
def test_the_way_out_and_in_again_loses_nothing(saved, shared_folder):
    """The way in is held to DeepSpeed's own files above, so here it can judge the way out."""
    first = start(saved, 3)
    first.load_checkpoint(FIXTURES / saved)
    folder = first.save_checkpoint(shared_folder / "run", client_state=job.CLIENT_STATE)
    on_first_rank(lambda: export_for_deepspeed(Path(folder), shared_folder / "out"))
    # DeepSpeed takes its first step with the saved rate, also where that is the config's own, as in "1-fp16".
    (file,) = shared_folder.glob("out/*/zero/optimizer_state.pt")
    rate = pickles.load(file.read_bytes())["param_groups"][0].get("lr")
    assert rate == pytest.approx(expected_of(saved)["records"][0]["lr"])
    engine = start(saved, 1)
    assert engine.load_checkpoint(shared_folder / "out")[1] == job.CLIENT_STATE
    check_course(saved, job.train(engine, 4))


def test_a_run_goes_on_in_the_same_folder_and_leaves_deepspeeds_files_as_they_are(shared_folder):
    source = copy_of("0.16.0/3", shared_folder)
    before, engine = contents(source), start("3", 2)
    engine.load_checkpoint(shared_folder)
    records = job.train(engine, 2)
    engine.save_checkpoint(shared_folder, keep=1)
    engine = start("3", 3)
    engine.load_checkpoint(shared_folder)
    check_course("0.16.0/3", records + job.train(engine, 2))
    assert contents(source) == before


def test_a_tag_or_its_own_folder_is_found_too_and_so_is_one_that_an_editor_has_written(shared_folder):
    source, engine = copy_of("0.20.4/0", shared_folder), start("0", 2)
    on_first_rank(lambda: (shared_folder / "latest").write_bytes(b"\xef\xbb\xbfglobal_step3\r\n"))
    for arguments in [shared_folder], [shared_folder, "global_step3"], [source]:
        assert engine.load_checkpoint(*arguments)[0] == str(source)
    with pytest.raises(drawbar.InputError, match='it has "global_step3"'):
        engine.load_checkpoint(shared_folder, "best")
    on_first_rank((shared_folder / "latest").unlink)
    assert engine.load_checkpoint(shared_folder)[0] == str(source)


def test_the_loader_goes_to_where_the_steps_have_led():
    engine = start("0", 0)
    loader = engine.training_dataloader = engine.deepspeed_io(torch.arange(2 * job.BATCH))
    epochs = [[batch.tolist() for batch in loader] for _ in range(2)]
    engine.load_checkpoint(FIXTURES / "0.20.4/0")
    batch = next(iter(loader))
    assert batch.tolist() == epochs[1][1] != epochs[0][0]


@pytest.mark.parametrize("saved", ["0.20.4/1-on4", "0.20.4/3-bf16", "0.19.6/3-universal"])
def test_zero_to_fp32_gives_the_masters(saved):
    weights = get_fp32_state_dict_from_zero_checkpoint(FIXTURES / saved)
    masters = {name: state["master"] for name, state in expected_of(saved)["state"].items()}
    assert_close({name: weights[name] for name in masters}, masters, 0)
    assert weights["head.weight"] is weights["embedding.weight"]
    assert_close(weights["frozen.weight"], job.start("0").module.frozen.weight, 2e-3 if "bf16" in saved else 0)


def test_the_weights_need_no_file_of_the_optimizer(shared_folder):
    source, engine = copy_of("0.20.4/1-on4", shared_folder), start("1", 3)
    on_first_rank(lambda: [file.unlink() for file in source.glob("*_optim_states.pt")])
    with pytest.raises(drawbar.InputError, match=r"zero_pp_rank_0_mp_rank_00_optim_states\.pt: .* is missing"):
        engine.load_checkpoint(shared_folder)
    engine.load_checkpoint(shared_folder, load_module_only=True)
    master = expected_of("0.20.4/1-on4")["state"]["hidden.weight"]["master"]
    assert_close(drawbar.safe_get_full_fp32_param(engine.module.hidden.weight), master, 0)


def flip_a_weight(file):
    with zipfile.ZipFile(file) as archive:
        values = max((archive.read(name) for name in archive.namelist() if "/data/" in name), key=len)
    file.write_bytes(file.read_bytes().replace(values, bytes([values[0] ^ 1]) + values[1:]))


DAMAGE = {"missing": Path.unlink, "cut": lambda file: os.truncate(file, 900), "flipped": flip_a_weight}


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize(
    ("saved", "name"),
    [
        ("0.20.4/1-on4", "zero_pp_rank_3_mp_rank_00_optim_states.pt"),
        ("0.20.4/1-on4", "mp_rank_00_model_states.pt"),
        ("0.16.0/3", "zero_pp_rank_1_mp_rank_00_model_states.pt"),
        ("0.16.0/2-moe", "layer_0_expert_3_mp_rank_00_model_states.pt"),
        ("0.16.0/1-universal", "zero/hidden.weight/exp_avg.pt"),
    ],
)
def test_a_missing_or_damaged_file_is_named_and_nothing_is_loaded(saved, name, damage, shared_folder):
    file, engine = copy_of(saved, shared_folder) / name, start(saved, 0)
    on_first_rank(lambda: DAMAGE[damage](file))
    before = engine.module.hidden.weight.clone()
    with pytest.raises(drawbar.InputError, match=str(file)):
        engine.load_checkpoint(shared_folder)
    assert engine.global_steps == 0 and engine.module.hidden.weight.equal(before)


def test_files_of_another_rank_or_step_are_refused(shared_folder):
    source, engine = copy_of("0.20.4/1-on4", shared_folder), start("1", 2)
    first, second = (source / f"zero_pp_rank_{rank}_mp_rank_00_optim_states.pt" for rank in (0, 1))
    later = pickles.load(second.read_bytes())
    later["optimizer_state_dict"]["base_optimizer_state"]["state"][0]["step"] += 1
    for change, message in (
        (lambda: pickles.save(later, second), r"steps \[3, 4\]"),
        (lambda: shutil.copy(first, second), "copy of"),
    ):
        on_first_rank(change)
        with pytest.raises(drawbar.InputError, match=message):
            engine.load_checkpoint(shared_folder)


def test_a_scheduler_follows_the_empty_groups_that_deepspeed_drops(shared_folder):
    def start_with(*empty):
        model = job.Model(0)
        groups = [
            *empty,
            {"params": [model.embedding.weight, model.hidden.weight]},
            {"params": [model.hidden.bias], "lr": 0.2},
        ]
        schedule = torch.optim.lr_scheduler.LambdaLR(
            optimizer := torch.optim.AdamW(groups, 0.1), lambda step: 1 / (1 + step)
        )
        return drawbar.initialize(
            model=model, optimizer=optimizer, lr_scheduler=schedule, config={"train_batch_size": job.BATCH}
        )[0]

    job.train(engine := start_with({"params": [], "lr": 7.0}), 2)
    folder = engine.save_checkpoint(shared_folder / "run")
    on_first_rank(lambda: export_for_deepspeed(Path(folder), shared_folder / "out"))
    for engine in start_with(), start_with({"params": []}):
        engine.load_checkpoint(shared_folder / "out")
        job.train(engine, 1)
        assert engine.get_lr()[-2:] == pytest.approx([0.1 / 4, 0.2 / 4])


class Toucher:
    def __init__(self, file):
        self.file = file

    def __reduce__(self):
        return Path.touch, (self.file,)


def test_no_code_that_a_file_names_is_run(shared_folder):
    file = copy_of("0.20.4/0", shared_folder) / "mp_rank_00_model_states.pt"
    touched = shared_folder / "touched"
    on_first_rank(lambda: torch.save(torch.load(file, weights_only=False) | {"own": Toucher(touched)}, file))
    with pytest.raises(drawbar.InputError, match=file.name):
        start("0", 0).load_checkpoint(shared_folder)
    assert not touched.exists()
    on_first_rank(lambda: torch.load(file, weights_only=False))
    assert touched.exists()


def test_another_optimizer_or_order_is_refused():
    with pytest.raises(drawbar.InputError, match=r"momentum_buffer.*but there is none"):
        start("2-sgd", 2).load_checkpoint(FIXTURES / "0.20.4/2-aligned")
    for saved in "0.20.4/0", "0.19.6/0-bf16-fused":
        model = job.Model(0)
        groups = [{"params": [model.hidden.weight, model.embedding.weight]}, {"params": [model.hidden.bias]}]
        config = {"train_batch_size": job.BATCH, "optimizer": {"type": "AdamW"}}
        with pytest.raises(drawbar.InputError, match="in the order and the groups that were saved"):
            drawbar.initialize(model=model, model_parameters=groups, config=config)[0].load_checkpoint(FIXTURES / saved)
