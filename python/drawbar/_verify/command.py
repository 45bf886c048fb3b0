"""Runs a job until its ranks have a verdict, and then ends it. The C++ command sets the stand-in up first."""

import contextlib
import os
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

from drawbar._verify.verdict import FILE_VARIABLE, STEPS_VARIABLE, Fault, Verdict


def _with_descendants(process: int) -> list[int]:
    """Stops each one first, so that it starts no other. Launchers put their ranks into sessions of their own."""
    children: list[str] = []
    with contextlib.suppress(OSError):
        os.kill(process, signal.SIGSTOP)
        for task in Path(f"/proc/{process}/task").iterdir():
            children += (task / "children").read_text().split()
    return [process, *(found for child in children for found in _with_descendants(int(child)))]


def _verdict_of(command: list[str], steps: str, file: Path) -> Verdict:
    def so_far() -> Verdict:
        return Verdict.from_json(file.read_text()) if file.exists() else Verdict()

    with subprocess.Popen(command, env=os.environ | {FILE_VARIABLE: str(file), STEPS_VARIABLE: steps}) as job:
        try:
            while job.poll() is None and not so_far().is_final:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    job.wait(0.1)
        finally:
            for process in _with_descendants(job.pid) if job.poll() is None else ():
                with contextlib.suppress(ProcessLookupError):
                    os.kill(process, signal.SIGKILL)
    verdict = so_far()
    if not verdict.is_final and job.returncode != 0:
        verdict.fault = Fault("setup", f"the job has ended with the status {job.returncode}", "see its own messages")
    elif not verdict.steps and not verdict.fault:
        advice = "give a command that trains with deepspeed.initialize or drawbar.initialize"
        verdict.fault = Fault("setup", "the job has ended without an update that could be checked", advice)
    return verdict


def main(steps: str, json_file: str, *command: str) -> int:
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        # An earlier verdict must not outlast a run that is interrupted.
        if json_file:
            Path(json_file).write_text(Verdict().to_json() + "\n")
        with tempfile.TemporaryDirectory() as folder:
            verdict = _verdict_of(list(command), steps, Path(folder, "verdict.json"))
        print(file=sys.stderr, flush=True)  # the job may have been ended within a line of its progress bar
        print(verdict, flush=True)
        if json_file:
            Path(json_file).write_text(verdict.to_json() + "\n")
    except OSError as error:
        print(f"error: {error}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    return 0 if verdict.holds else 1


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
