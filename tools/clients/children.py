"""Starts a job's commands in this venv, offline, and ends every process that they leave."""

import atexit
import contextlib
import ctypes
import os
import signal
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import psutil

TIME_LIMIT_SECONDS = 280
PR_SET_CHILD_SUBREAPER = 36
OFFLINE = {
    **dict.fromkeys(["HF_HUB_OFFLINE", "HF_DATASETS_OFFLINE", "HF_HUB_DISABLE_TELEMETRY", "DO_NOT_TRACK"], "1"),
    # Without this, ms-swift would contact ModelScope, which has no offline mode.
    "USE_HF": "1",
    "GRADIO_ANALYTICS_ENABLED": "False",
    "WANDB_MODE": "disabled",
    "MASTER_ADDR": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
}


class JobError(Exception):
    """A job failed, or its results are wrong."""


class Run(NamedTuple):
    command: str
    process: subprocess.Popen[bytes]
    log: Path


def free_port() -> str:
    """Reserves a port. Its socket stays bound, so that no other program gets the port before the job listens."""
    holder = socket.socket()
    atexit.register(holder.close)
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    return str(holder.getsockname()[1])


@contextlib.contextmanager
def own_children() -> Iterator[None]:
    """Kills this process's descendants at the end. A process group would miss torchrun's ranks, which leave it."""
    # A rank whose launcher has died becomes a child of this process, and so is still found.
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    for number in signal.SIGTERM, signal.SIGHUP:
        signal.signal(number, signal.default_int_handler)
    try:
        yield
    finally:
        while children := psutil.Process().children():
            for child in children:
                child.kill()
                child.wait()


def start(command: str, folder: Path, **variables: str) -> Run:
    """Starts the command without any variable that could lead it to a checkout, or the user's caches and accounts."""
    environment = {
        "PATH": os.pathsep.join([str(Path(sys.executable).parent), os.defpath]),
        "HOME": str(folder),
        "CUDA_VISIBLE_DEVICES": "",
        "OMP_NUM_THREADS": "1",
        "PYTHONPYCACHEPREFIX": sys.pycache_prefix or "",
        **OFFLINE,
        **variables,
    }
    with tempfile.NamedTemporaryFile(dir=folder, suffix=".log", delete=False) as log:
        process = subprocess.Popen(
            command.split(), cwd=folder, env=environment, stdin=subprocess.DEVNULL, stdout=log, stderr=log
        )
    return Run(command, process, Path(log.name))


def wait_for(run: Run) -> str:
    """Waits for the command, and returns all that it has printed. Raises JobError if it fails or takes too long."""
    with contextlib.suppress(subprocess.TimeoutExpired):
        run.process.wait(TIME_LIMIT_SECONDS)
    log = run.log.read_text(errors="replace")
    if (status := run.process.returncode) != 0:
        end = f"ran for more than {TIME_LIMIT_SECONDS} s" if status is None else f"ended with status {status}"
        raise JobError(f"`{run.command}` {end}:\n{log}")
    return log
