import logging
import os
import sys
import tempfile
from pathlib import Path

import pytest
import torch.distributed as dist

import drawbar

sys.dont_write_bytecode = True
sys.path.insert(0, str(Path(__file__).parent))
os.environ.update(GLOO_SOCKET_IFNAME="lo", PYTHONDONTWRITEBYTECODE="1")
# On a GPU, transformers would download kernels.
os.environ["USE_HUB_KERNELS"] = "0"

import simulated

simulated.install()


@pytest.fixture(autouse=True)
def default_group():
    drawbar.init_distributed()


@pytest.fixture(autouse=True)
def small_tables_are_units(monkeypatch):
    """At ZeRO-3 a real model's untied embedding and head are units of their own, so the tests' are too."""
    monkeypatch.setattr(drawbar._zero.units, "LARGE_TABLE", 256)


@pytest.fixture(autouse=True)
def fresh_clients():
    yield
    if jobs := sys.modules.get("trainer_jobs"):
        jobs.reset_clients()


@pytest.fixture
def messages(caplog):
    """It has what the engine prints, which only rank 0 does."""
    logging.getLogger("drawbar").addHandler(caplog.handler)
    yield caplog
    logging.getLogger("drawbar").removeHandler(caplog.handler)


@pytest.fixture
def shared_folder(request):
    """The same on all ranks."""
    with tempfile.TemporaryDirectory() as own:
        folder = [own]
        dist.broadcast_object_list(folder)
        yield Path(folder[0])
        # A rank that has failed alone must not wait for the others.
        if not request.session.testsfailed:
            dist.barrier()
