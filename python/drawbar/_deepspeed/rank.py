"""The start of each of the launcher's ranks. It is run as a file, and becomes the user's program."""

import json
import os
import signal
import sys


def main() -> None:
    job = json.loads(os.environ.pop("DRAWBAR_RANK_COMMAND"))
    rank, ranks = int(os.environ["LOCAL_RANK"]), int(os.environ["LOCAL_WORLD_SIZE"])
    os.environ.update(job["environment"])
    if cores := job["cores"]:
        share = max(1, len(cores) // ranks)
        os.sched_setaffinity(0, (cores * ranks)[rank * share :][:share])
        os.environ["OMP_NUM_THREADS"] = str(share)
    if job["log"]:
        log = os.open(f"{job['log']}_rank{os.environ['RANK']}.log", os.O_WRONLY | os.O_CREAT | os.O_APPEND, 0o666)
        os.dup2(log, 1)
        os.dup2(log, 2)
    for number in signal.SIGPIPE, signal.SIGXFSZ:
        signal.signal(number, signal.SIG_DFL)
    words = [*job["program"], *([f"--local_rank={rank}"] if job["passes_rank"] else []), *job["arguments"]]
    try:
        os.execvp(words[0], words)
    except OSError as error:
        print(f"error: cannot run {words[0]}: {error.strerror}", file=sys.stderr)
        sys.exit(2)


if __name__ == "__main__":
    main()
