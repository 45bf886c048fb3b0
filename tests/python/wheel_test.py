"""The package as pip installs it. The wheel is packed by the real pyproject.toml, from what is already compiled."""

import sys

from processes import HERE, PACKAGE, run

CHECKOUT = HERE.parents[1]
NO_CHECKOUT = ["env", "-u", "PYTHONPATH"]
OFFLINE = ["--no-index", "--no-deps", "--no-cache-dir", "--disable-pip-version-check"]


def test_a_trainer_job_for_gpus_runs_from_an_installed_wheel(tmp_path):
    settings = [f"-Ccmake.source-dir={HERE / 'wheel'}", f"-Ccmake.define.BUILD_FOLDER={PACKAGE.parents[1]}"]
    pip_wheel = [sys.executable, "-m", "pip", "wheel", *OFFLINE, "--no-build-isolation", *settings]
    run([*NO_CHECKOUT, *pip_wheel, "--wheel-dir", tmp_path, CHECKOUT])
    run([sys.executable, "-m", "venv", "--system-site-packages", "--without-pip", tmp_path / "venv"])
    python = [*NO_CHECKOUT, tmp_path / "venv/bin/python"]
    run([*python, "-m", "pip", "install", *OFFLINE, *tmp_path.glob("drawbar-*.whl")])
    assert "trainer: equals one process" in run([*python, CHECKOUT / "tools/clients/check.py", "trainer"])[0]
