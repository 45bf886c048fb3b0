"""Starts programs, and ends all that they have started."""

import atexit
import contextlib
import os
import shutil
import signal
import socket
import subprocess
from pathlib import Path

import pytest

import drawbar

HERE = Path(__file__).parent
PACKAGE = Path(drawbar.__file__).parent
ENVIRONMENT = {**os.environ, "PYTHONPATH": f"{PACKAGE.parent}{os.pathsep}{HERE}", "OMP_NUM_THREADS": "1"}


def launch(ranks):
    return [PACKAGE / "bin/drawbar", "launch", f"--ranks={ranks}", "--"]


@contextlib.contextmanager
def started(command, folder=None, **variables):
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(
        list(map(str, command)), env=ENVIRONMENT | variables, cwd=folder, start_new_session=True, **pipes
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


@contextlib.contextmanager
def network_of(count):
    """Makes network namespaces with the addresses 10.0.0.1 and up on the interface `wire`, and gives their names."""
    if os.geteuid() != 0 or not shutil.which("ip"):
        pytest.skip("network namespaces need root and iproute2")
    switch, *hosts = (f"drawbar-{os.getpid()}-{number}" for number in range(count + 1))
    with contextlib.ExitStack() as stack:
        for name in switch, *hosts:
            if subprocess.run(["ip", "netns", "add", name], check=False).returncode != 0:
                pytest.skip("this machine allows no network namespace")
            stack.callback(run, ["ip", "netns", "delete", name])
        commands = [f"{switch} link add name hub up type bridge"]
        for number, host in enumerate(hosts, 1):
            commands += [f"{switch} link add port{number} up master hub type veth peer wire netns {host}"]
            commands += [f"{host} {words}" for words in ("link set lo up", "link set wire up")]
            commands += [f"{host} address add 10.0.0.{number}/24 dev wire"]
        for command in commands:
            run(["ip", "-n", *command.split()])
        yield hosts


def free_port():
    """It stays bound, so that the system gives it to no other test before the program listens on it."""
    holder = socket.socket()
    atexit.register(holder.close)
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("127.0.0.1", 0))
    return str(holder.getsockname()[1])
