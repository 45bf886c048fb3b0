"""`python -m drawbar ARGS` is the command `drawbar ARGS`."""

import ctypes
import os
import signal
import sys
import tempfile
from pathlib import Path

import torch

from drawbar._parallel import c10d

PACKAGE = Path(__file__).parent


def run_within_python(words: list[str]) -> int:
    """Runs the command in a child process, since it handles signals on one thread and torch has started others."""
    with tempfile.TemporaryDirectory() as folder:
        if child := os.fork():
            signal.signal(signal.SIGINT, signal.SIG_IGN)
            return os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
        c10d.use_store(lambda: torch.distributed.FileStore(str(Path(folder, "store"))))
        command = ctypes.CDLL(str(PACKAGE / "lib/libdrawbar_command.so"))
        status = command.main(len(words), (ctypes.c_char_p * (len(words) + 1))(*map(os.fsencode, words)))
        ctypes.CDLL(None).fflush(None)
        os._exit(status)


def main() -> None:
    words = [str(PACKAGE / "bin/drawbar"), *sys.argv[1:]]
    for number in signal.SIGPIPE, signal.SIGXFSZ:
        signal.signal(number, signal.SIG_DFL)
    if words[1:2] in (["as-deepspeed"], ["verify"], ["export"], ["checkpoints"]):
        os.environ["DRAWBAR_PYTHON"] = sys.executable
    # The plugin c10d gets its process groups from Python.
    if words[1:2] == ["conform"] and any(word == "c10d" or word.endswith("_c10d.so") for word in words):
        sys.exit(run_within_python(words))
    os.execv(words[0], words)


if __name__ == "__main__":
    main()
