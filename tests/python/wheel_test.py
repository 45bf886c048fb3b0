"""The package as pip installs it. The wheel is packed by the real pyproject.toml, from what is already compiled."""

import json
import os
import re
import statistics
import sys

import pytest
from processes import HERE, PACKAGE, run

CHECKOUT = HERE.parents[1]
# With these, pip takes the build backends from the tests' own environment, and downloads nothing.
OFFLINE = ["PIP_NO_INDEX=1", "PIP_NO_BUILD_ISOLATION=0", "PIP_NO_CACHE_DIR=1", "PIP_DISABLE_PIP_VERSION_CHECK=1"]


@pytest.fixture(scope="module")
def in_venv(tmp_path_factory):
    """The start of a command that runs in a venv with the wheel, and does not see the checkout."""
    folder = tmp_path_factory.mktemp("wheel")
    prefix = ["env", "-u", "PYTHONPATH", *OFFLINE, f"PATH={folder}/venv/bin:{os.environ['PATH']}"]
    settings = [f"-Ccmake.source-dir={HERE / 'wheel'}", f"-Ccmake.define.BUILD_FOLDER={PACKAGE.parents[1]}"]
    run([*prefix, sys.executable, "-m", "pip", "wheel", "--no-deps", *settings, "--wheel-dir", folder, CHECKOUT])
    run([sys.executable, "-m", "venv", "--system-site-packages", "--without-pip", folder / "venv"])
    (folder / "venv/bin/pip").write_text('#!/bin/sh\nexec python -m pip "$@"\n')
    (folder / "venv/bin/pip").chmod(0o755)
    run([*prefix, "pip", "install", "--no-deps", *folder.glob("drawbar-*.whl")])
    return prefix


def test_a_trainer_job_for_gpus_runs_from_an_installed_wheel(in_venv):
    assert "trainer: equals one process" in run([*in_venv, "python", CHECKOUT / "tools/clients/check.py", "trainer"])[0]


def test_the_manual_of_plugins_leads_from_an_empty_folder_to_a_trained_model(in_venv, tmp_path):
    manual = (CHECKOUT / "docs/plugins.md").read_text()
    (tmp_path / "zero3.json").write_text(re.findall(r"```json\n(.*?)```", manual, re.DOTALL)[0])
    commands = re.findall(r"```sh\n(.*?)```", manual, re.DOTALL)
    commands += ["drawbar plugins", "drawbar check zero3.json", "python -m pytest -q mine"]
    out, err = run(["env", "-C", tmp_path, *in_venv, "sh", "-ec", "\n".join(commands)])
    assert len((tmp_path / "mine/mine.c").read_text().splitlines()) < 60
    assert all(f"pass  {check} " in out for check in ("coupling", "resume", "against", "vectors"))
    assert re.search(r"optimizer +mine +0.1.0 +\S+/site-packages/drawbar_mine/optimizer_mine.so", out)
    assert re.search(r"optimizer +mine_py +0.1.0 +drawbar_mine_py:MinePy", out)
    assert "optimizer mine, sharding zero2" in err
    assert "optimizer mine_py, sharding zero3" in err
    losses = [json.loads(line)["loss"] for line in (tmp_path / "run.jsonl").read_text().splitlines()]
    # RMSProp's loss has spikes, which move with every edit of the project's text.
    assert len(losses) == 40
    assert losses[0] > 5
    assert statistics.median(losses[-11:]) < 4
