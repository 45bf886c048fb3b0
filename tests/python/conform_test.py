"""`drawbar conform` on optimizer classes: each check finds its own fault."""

import json
import sys

from packages import install
from processes import ENVIRONMENT, HERE, PACKAGE, started

FAULTS = {
    "update": ("Raises", "KeyError: 'learning_rate' (", "wrong_optimizers.py:"),
    "options": ("UnguardedOption", "with root = 0", "ZeroDivisionError"),
    "zeros": ("DividesByZero", "inf or NaN"),
    "shapes": ("NeedsDimensions", "0-d tensor"),
    "long": ("Overflows", "OverflowError"),
    "determinism": ("CountsInModule", "in a second run"),
    "descent": ("Climbs", "moves up its gradient"),
    "schedule": ("FixedRate", 'a change of "lr"'),
    "coupling": ("ClipsWhenLarge", "with the gradients of only half the tensors", "[301,300]"),
    "stages": ("ReadsTheRanks", "on 3 ranks", "at stage 0: after step 1"),
    "resume": ("CountsInInstance", "resumed at step 47: after step 48"),
}


def drawbar(*words, command=(sys.executable, "-m", "drawbar"), **variables):
    with started([*command, *words], HERE / "programs", **variables) as process:
        out, err = process.communicate(timeout=200)
    return process.returncode, out, err


# One process runs them all, since importing torch takes longer than most checks.
ON_EACH_FAULT = """
import sys
from drawbar.__main__ import run_within_python
for pair in sys.argv[2:]:
    check, name = pair.split("=")
    words = ["drawbar", "conform", f"wrong_optimizers:{name}", "--only", check, "--json", f"{sys.argv[1]}/{check}"]
    assert run_within_python(words) == 1, pair
"""


def test_each_fault_fails_its_check(tmp_path):
    pairs = (f"{check}={name}" for check, (name, *_) in FAULTS.items())
    status, _, err = drawbar(tmp_path, *pairs, command=[sys.executable, "-c", ON_EACH_FAULT])
    assert status == 0, err
    for check, (_, *details) in FAULTS.items():
        result = json.loads((tmp_path / check).read_text())["checks"][-1]
        assert (result["name"], result["status"]) == (check, "fail")
        assert all(detail in result["detail"] for detail in details), result["detail"]


def test_a_class_that_draws_random_numbers_passes_every_check_that_a_fault_has_failed():
    # The program without Python hands a class over to Python.
    status, out, err = drawbar("conform", "wrong_optimizers:Noisy", "--json", command=[PACKAGE / "bin/drawbar"])
    results = {result["name"]: result for result in json.loads(out)["checks"]}
    assert status == 0, err
    assert results.keys() == {"descriptor", *FAULTS}
    assert results["coupling"]["detail"] == "it couples them, and runs on rank 0"


def test_a_plugin_is_held_to_a_class_also_in_options_that_are_idle_by_default():
    status, out, _ = drawbar("conform", "cpu_adam", "--only", "against", "--against", "torch.optim:Adam")
    assert status == 1
    assert "FAIL  against        against Adam with weight_decay = 0.1" in out


def test_a_class_that_cannot_be_had_is_bad_input_and_spoils_no_list(tmp_path):
    status, out, _ = drawbar("conform", "json:JSONDecoder")
    assert status == 2
    assert "json:JSONDecoder: it is no subclass of torch.optim.Optimizer" in out
    install(tmp_path, "two", "optimizers", {"gone": "no_such_module:Gone", "lion": "torch.optim:RMSprop"})
    status, out, err = drawbar("plugins", PYTHONPATH=f"{ENVIRONMENT['PYTHONPATH']}:{tmp_path}")
    assert status == 0
    assert "no_such_module:Gone: cannot import it: ModuleNotFoundError" in err
    assert "optimizer_lion.so is hidden by torch.optim:RMSprop)" in out
    assert "optimizer     lion             1.5     torch.optim:RMSprop\n" in out
