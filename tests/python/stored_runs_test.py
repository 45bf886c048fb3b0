"""Checkpoint folders that a release has written load whole, in each of its layouts."""

import shutil
from pathlib import Path

import pytest
import torch
from stored_runs import BOTH_CONFIG, SAMPLES, TAGS_CONFIG, make_model

import drawbar

FIXTURES = Path(__file__).parents[1] / "fixtures"


def start(config):
    return drawbar.initialize(model=make_model(0.0), config=config, training_data=SAMPLES)


def step(engine, batch):
    engine.backward(engine(batch).square().mean())
    engine.step()


def test_a_tags_folder_resumes_its_weights_optimizer_schedule_and_epoch():
    """The run had trained one epoch under the stand-in."""
    reference = make_model()
    optimizer = torch.optim.AdamW(reference[1].parameters(), weight_decay=0.1)
    epochs = [torch.randperm(12, generator=torch.Generator().manual_seed(epoch)) for epoch in (0, 1)]
    for number, rows in enumerate(torch.cat(epochs).split(4)):
        optimizer.param_groups[0]["lr"] = 0.01 + 0.01 * max(number - 1, 0)
        optimizer.zero_grad()
        reference(SAMPLES[rows]).square().mean().backward()
        optimizer.step()

    engine, _, loader, _ = start(TAGS_CONFIG)
    assert engine.load_checkpoint(FIXTURES / "tags-1")[1] == {"rank": 0}
    for batch in loader:
        step(engine, batch)
    torch.testing.assert_close(engine.full_state_dict(), dict(reference.state_dict()))


def test_a_numbered_folder_resumes_its_order_and_the_rate_that_the_program_had_set():
    """The run had set its rate to 0.2, and trained two steps under drawbar.initialize."""
    engine, _, loader, _ = start(BOTH_CONFIG)
    _, state = engine.load_checkpoint(FIXTURES / "both-layouts-1/000001-step-2")
    rest = next(iter(loader))[:, 0].mul(12).round().tolist()
    assert sorted(state["seen"] + rest) == list(range(12))
    for rate in 0.1, 0.1, 0.05:
        assert engine.get_lr() == pytest.approx([rate])
        step(engine, SAMPLES[:4])


def test_the_newest_checkpoint_wins_among_all_layouts(tmp_path):
    """The run had saved steps 2 and 9 in numbered folders, and step 7 under a tag."""
    run = shutil.copytree(FIXTURES / "both-layouts-1", tmp_path / "run")
    engine = start(BOTH_CONFIG)[0]

    def loaded_step(*tag):
        engine.load_checkpoint(run, *tag)
        return engine.global_steps

    assert loaded_step() == 9
    shutil.move(run / "000002-step-9", tmp_path)
    assert loaded_step() == 7
    shutil.move(tmp_path / "000002-step-9", run)
    assert loaded_step("global_step7") == 7
    # This replaces the older layout within that tag's folder, and is the newest although another has more steps.
    engine.save_checkpoint(run)
    names = sorted(path.name for path in (run / "global_step7").iterdir())
    assert names == [next(run.glob("frozen-*")).name, "manifest.json", "rank-0.safetensors"]
    assert loaded_step() == 7
