"""Starts programs, and ends all that they have started."""

import atexit
import contextlib
import os
import signal
import socket
import subprocess
from pathlib import Path

import drawbar

HERE = Path(__file__).parent
PACKAGE = Path(drawbar.__file__).parent
ENVIRONMENT = {**os.environ, "PYTHONPATH": f"{PACKAGE.parent}{os.pathsep}{HERE}", "OMP_NUM_THREADS": "1"}


def launch(ranks):
    return [PACKAGE / "bin/drawbar", "launch", f"--ranks={ranks}", "--"]


@contextlib.contextmanager
def started(command, **variables):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(
        list(map(str, command)), env=ENVIRONMENT | variables, start_new_session=True, **pipes
    ) as process:
        try:
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def run(command):
    with started(command) as process:
        out, err = process.communicate(timeout=300)
    assert process.returncode == 0, out + err
    return out, err


def free_port():
    """It stays bound, so that the system gives it to no other test before the program listens on it."""
    holder = socket.socket()
    atexit.register(holder.close)
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    return str(holder.getsockname()[1])
