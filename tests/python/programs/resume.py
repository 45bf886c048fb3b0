"""usage: resume.py FOLDER STAGE LAST_STEP. Goes on with each foreign optimizer's run, and checks it."""

import sys
from pathlib import Path

from optimizers import FOREIGN, in_two_groups
from support import Regression, assert_close, assert_same_weights, regression_batches, seeded, start, train, train_alone

folder, stage, last_step = Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3])
for name, (make, _) in FOREIGN.items():
    batches, reference = regression_batches(9)[:last_step], seeded(Regression)
    expected = train_alone(reference, in_two_groups(make)(reference.parameters()), batches)
    engine = start(seeded(Regression), stage, in_two_groups(make))
    engine.load_checkpoint(folder / name)
    assert engine.global_steps == last_step - 3
    assert_close(train(engine, batches[-3:]), expected[-3:])
    assert_same_weights(engine, reference)
    engine.save_checkpoint(folder / name)
