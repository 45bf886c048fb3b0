"""`python -m drawbar ARGS` is the command `drawbar ARGS`."""

import ctypes
import os
import re
import signal
import sys
import tempfile
from pathlib import Path

import torch

from drawbar._packages.installed import class_entries, plugin_folders
from drawbar._parallel import c10d

PACKAGE = Path(__file__).parent
PR_SET_PDEATHSIG = 1


def run_within_python(words: list[str]) -> int:
    """Runs the command in a child process, since it handles signals on one thread and torch has started others."""
    with tempfile.TemporaryDirectory() as folder:
        if child := os.fork():
            signal.signal(signal.SIGINT, signal.SIG_IGN)
            for number in signal.SIGTERM, signal.SIGHUP:
                signal.signal(number, lambda received, _: os.kill(child, received))
            status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
            return status if status >= 0 else 128 - status
        ctypes.CDLL(None).prctl(PR_SET_PDEATHSIG, signal.SIGKILL)
        signal.signal(signal.SIGINT, signal.SIG_DFL)
        # The checks of a class keep their files in the temporary folder, which is therefore one of their own.
        os.environ["TMPDIR"] = folder
        c10d.use_store(lambda: torch.distributed.FileStore(str(Path(folder, "store"))))
        command = ctypes.CDLL(str(PACKAGE / "lib/libdrawbar_command.so"))
        status = command.main(len(words), (ctypes.c_char_p * (len(words) + 1))(*map(os.fsencode, words)))
        ctypes.CDLL(None).fflush(None)
        os._exit(status)


def needs_python(command: str, arguments: list[str]) -> bool:
    """True if the command may have to import an optimizer class, or to ask torch for the process groups of c10d."""
    if command == "conform" and any(":" in word or re.search(r"(^|_)c10d(\.so)?$", word) for word in arguments):
        return True
    return command in ("check", "conform", "plugins", "schema") and bool(class_entries())


def main() -> None:
    words = [str(PACKAGE / "bin/drawbar"), *sys.argv[1:]]
    for number in signal.SIGPIPE, signal.SIGXFSZ:
        signal.signal(number, signal.SIG_DFL)
    if words[1:2] in (["as-deepspeed"], ["verify"], ["export"], ["checkpoints"], ["plan"]):
        os.environ["DRAWBAR_PYTHON"] = sys.executable
    if words[1:] and needs_python(words[1], words[2:]):
        # As with `python -m`, a module that the command line names may be in the current folder.
        if words[1] == "conform" and any(re.fullmatch(r"(--against=)?[\w.]+:[\w.]+", word) for word in words):
            sys.path.insert(0, os.getcwd())
        sys.exit(run_within_python(words))
    # A program without Python cannot read the entry points.
    if folders := plugin_folders():
        os.environ["DRAWBAR_PLUGIN_PATH"] = ":".join([os.environ.get("DRAWBAR_PLUGIN_PATH", ""), *folders]).lstrip(":")
    os.execv(words[0], words)


if __name__ == "__main__":
    main()
