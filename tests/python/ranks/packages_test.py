"""An optimizer that pip has installed, in C or in Python, has a name in the config."""

from __future__ import annotations

import functools
import math
import shutil
import sys
from typing import TYPE_CHECKING, Annotated, Literal

import pytest
import torch
from packages import install
from processes import PACKAGE
from support import (
    Regression,
    assert_close,
    assert_same_weights,
    config_for,
    regression_batches,
    seeded,
    train,
    train_alone,
)
from trainer_jobs import BATCHES, LLAMA, SAMPLES, arguments, auto_config, hf, logged, saved

import drawbar

if TYPE_CHECKING:
    from torch.optim.optimizer import ParamsT

BUILD = PACKAGE.parents[1]


class Typed(torch.optim.SGD):
    """Its annotations are text, and one names a type that only a type checker has."""

    def __init__(
        self,
        params: ParamsT,
        rounds: int,
        beta: Annotated[float, "[0, 1)", "a decay rate"] = 0.5,
        mode: Literal["fast", "exact"] = "fast",
        betas: tuple[float, float] = (0.9, 0.99),
        sizes: list[int] | None = None,
        limit: float = math.inf,
        scale: int = 0.5,
        warmup=0,
        cautious=False,
        dtype: torch.dtype = torch.float32,
        **others,
    ):
        super().__init__(params, **others)
        self.given = {
            key: value for key, value in locals().items() if key not in ("self", "params", "others", "__class__")
        }


@pytest.fixture(autouse=True)
def site(tmp_path, monkeypatch):
    """The SDK's two examples are installed, as "example" and "example_py"."""
    (tmp_path / "in_c/plugins").mkdir(parents=True)
    (tmp_path / "in_c/__init__.py").write_text("raise SystemExit('a package of plugins is never imported')")
    (tmp_path / "in_c/plugins/optimizer_example.so").symlink_to(BUILD / "examples/optimizer_example.so")
    shutil.copy(BUILD / "share/drawbar/sdk/examples/optimizer.py", tmp_path / "in_python.py")
    install(tmp_path, "in_c", "plugins", {"example": "in_c.plugins"})
    classes = {"Example_Py": "in_python:Example", "typed": f"{__name__}:Typed", "gone": "in_python:Gone"}
    install(tmp_path, "in_python", "optimizers", classes)
    monkeypatch.syspath_prepend(tmp_path)
    yield tmp_path
    sys.modules.pop("in_python", None)


def by_name(name, stage=2, groups=None, **params):
    optimizer = {"type": name, "params": params} | ({"groups": groups} if groups else {})
    return drawbar.initialize(model=seeded(Regression), config=config_for(stage, optimizer=optimizer))[0]


# With a first beta of 0, AdamW is the examples' RMSProp.
rmsprop = functools.partial(torch.optim.AdamW, lr=0.01, betas=(0.0, 0.9), eps=1e-3, weight_decay=0.0)


@pytest.mark.parametrize("name", ["example", "EXAMPLE_py"])
def test_trainer_takes_it_by_name_at_stage_3_and_resumes(name, shared_folder):
    reference = saved(shared_folder, hf.AutoModelForCausalLM, LLAMA)
    expected = train_alone(reference, rmsprop(reference.parameters()), BATCHES[:4])
    config = auto_config(3, optimizer={"type": name, "params": {"lr": "auto", "eps": "auto", "beta": 0.9}})
    for steps in 2, 4:
        args = arguments(shared_folder, config, max_steps=steps, save_strategy="steps", save_steps=2)
        trainer = hf.Trainer(
            hf.AutoModelForCausalLM.from_pretrained(shared_folder / "base"), args, train_dataset=SAMPLES
        )
        trainer.train(resume_from_checkpoint=steps > 2)
    assert_close(logged(trainer, "loss"), expected)
    assert_same_weights(trainer.deepspeed, reference)
    assert (trainer.deepspeed._foreign is None) == (name == "example")


def test_a_class_takes_the_configs_groups_and_gets_its_parameters_names():
    reference = seeded(Regression)
    groups = [{"params": reference.blocks.parameters()}, {"params": reference.head.parameters(), "lr": 0.05}]
    expected = train_alone(reference, rmsprop(groups), regression_batches())
    engine = by_name("example_py", groups=[{"names": "head.*", "params": {"lr": 0.05}}], lr=0.01, beta=0.9, eps=1e-3)
    assert_close(train(engine, regression_batches()), expected)
    assert engine.basic_optimizer.param_groups[1]["param_names"] == ["head.weight", "head.bias"]


def test_options_reach_a_class_in_the_types_of_its_signature():
    defaults = {"beta": 0.5, "mode": "fast", "betas": (0.9, 0.99), "sizes": None, "limit": math.inf, "scale": 0.5}
    defaults |= {"warmup": 0, "cautious": False, "dtype": torch.float32}
    assert by_name("typed", rounds=3).basic_optimizer.given == {"rounds": 3, **defaults}
    params = {"rounds": 5e2, "mode": "EXACT", "betas": [0, 1], "sizes": [4], "limit": 2, "scale": 0.25, "warmup": 10}
    optimizer = by_name("typed", **params, cautious=True, momentum=0.5).basic_optimizer
    typed = {"rounds": 500, "mode": "exact", "betas": (0.0, 1.0), "sizes": [4], "limit": 2.0, "scale": 0.25}
    expected = {"rounds": 0} | defaults | typed | {"warmup": 10, "cautious": True}
    assert {key: repr(value) for key, value in optimizer.given.items()} == {
        key: repr(value) for key, value in expected.items()
    }
    assert optimizer.defaults["momentum"] == 0.5


@pytest.mark.parametrize(
    ("name", "params", "message"),
    [
        ("example_py", {"betta": 0.5}, r'config:\d+: unknown key "optimizer.params.betta"; did you mean "beta"'),
        ("example_py", {"beta": 1}, r"a number in \[0, 1\)"),
        ("example_pi", {}, 'Did you mean "example_py"'),
        ("typed", {}, '"optimizer.params.rounds" has no default; give it a whole number'),
        ("typed", {"rounds": 1, "mode": "slow"}, "one of fast, exact"),
        ("typed", {"rounds": 1, "dtype": "float16"}, 'unknown key "optimizer.params.dtype"'),
        ("typed", {"rounds": 1, "momentum": -1}, 'Typed refuses its "params": ValueError: Invalid momentum'),
        ("gone", {}, "in_python:Gone: cannot import it: AttributeError"),
        ("AdamW", {"groups": [{"names": "head.*", "type": "example_py"}]}, '"example_py" is a Python class'),
    ],
)
def test_a_wrong_option_or_name_is_refused(name, params, message):
    with pytest.raises(drawbar.InputError, match=message):
        by_name(name, **params)


def test_a_config_alone_imports_nothing(site):
    (site / "bait.py").write_text("import torch\nclass Bait(torch.optim.SGD): pass\n")
    install(site / "folder", "bait", "optimizers", {"bait": "bait:Bait"})
    for name in "bait:Bait", "bait.Bait", "bait":
        config = config_for(0, optimizer={"type": name}, plugin_paths=[str(site), str(site / "folder")])
        with pytest.raises(drawbar.InputError, match=r"there is no optimizer plugin|cannot import a class"):
            drawbar.initialize(model=Regression(), config=config)
    by_name("example")
    assert not {"bait", "in_c", "in_python"} & sys.modules.keys()


def test_a_class_hides_a_shipped_plugin_but_not_an_installed_one_nor_deepspeeds_adam(site):
    install(site, "rival", "optimizers", dict.fromkeys(["lion", "example", "adamw"], "in_python:Example"))
    assert [by_name(name)._foreign is not None for name in ("Lion", "example", "AdamW")] == [True, False, False]


def test_two_classes_of_one_name_are_refused(site):
    install(site, "rival", "optimizers", {"example_py": "torch.optim:RMSprop"})
    with pytest.raises(drawbar.InputError, match=r"in_python:Example and torch.optim:RMSprop are both installed"):
        by_name("example_py")
