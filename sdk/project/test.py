"""Checks the plugin as it is installed. Run `pip install .`, and then `pytest`."""

import subprocess
import sys


def test_it_conforms() -> None:
    # To check an optimizer's formula too, add "--against" or "--vectors".
    subprocess.run([sys.executable, "-m", "drawbar", "conform", "@NAME@"], check=True)
