"""A resume neither repeats nor replaces anything in silence."""

import pytest
import torch.distributed as dist
from support import BATCH, Regression, assert_same_weights, regression_batches, seeded, sgd, start, train, train_alone

import drawbar


def test_csv_rows_stand_once(shared_folder):
    def started():
        return start(Regression(), 0, csv_monitor={"enabled": True, "output_path": str(shared_folder), "job_name": "j"})

    def train_to(engine, last):
        while engine.global_steps < last:
            train(engine, regression_batches(1))
            engine.monitor.write_events([("own", 1, engine.global_steps)])

    def steps_in(name):
        dist.barrier()
        steps = [int(row.split(",")[0]) for row in (shared_folder / "j" / name).read_text().splitlines()[1:]]
        dist.barrier()
        return steps

    first = started()
    train_to(first, 2)
    first.save_checkpoint(shared_folder)
    train_to(first, 5)
    for engine, last in (started(), 4), (first, 3):
        engine.load_checkpoint(shared_folder)
        train_to(engine, last)
        assert steps_in("Train_Samples_lr.csv") == [BATCH * step for step in range(1, last + 1)]
        assert steps_in("own.csv") == list(range(1, last + 1))
    train_to(started(), 1)
    assert (steps_in("own.csv"), steps_in("own.csv.1")) == ([1], [1, 2, 3])


def test_without_its_frozen_weights_a_checkpoint_resumes_only_on_the_same_ones(shared_folder):
    def make(frozen_value):
        model = seeded(Regression)
        model.blocks[0].requires_grad_(False).weight.fill_(frozen_value)
        return model

    reference, engine, batches = make(0.1), start(make(0.1), 3), regression_batches()
    train_alone(reference, sgd(reference.parameters()), batches)
    train(engine, batches[:2])
    engine.save_checkpoint(shared_folder)
    for file in shared_folder.glob("*/frozen-*") if dist.get_rank() == 0 else ():
        file.unlink()
    dist.barrier()
    with pytest.raises(drawbar.InputError, match="frozen weights are not with it"):
        start(make(0.2), 3).load_checkpoint(shared_folder, load_module_strict=False)
    engine = start(make(0.1), 3)
    engine.load_checkpoint(shared_folder, load_module_strict=False)
    train(engine, batches[2:])
    assert_same_weights(engine, reference)
