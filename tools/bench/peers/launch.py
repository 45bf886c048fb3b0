"""Starts the ranks of a peer on this machine."""

import os
import socket
from collections.abc import Callable

import torch


def run_rank(rank: int, main: Callable[[int], None]) -> None:
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
    main(rank)


def spawn(main: Callable[[int], None], ranks: int) -> None:
    """Calls main(rank) in one process per rank, with the environment that torch.distributed and DeepSpeed read."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    os.environ.update(WORLD_SIZE=str(ranks), LOCAL_SIZE=str(ranks))
    os.environ.update(MASTER_ADDR="127.0.0.1", MASTER_PORT=str(port), GLOO_SOCKET_IFNAME="lo")
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, len(os.sched_getaffinity(0)) // ranks)))
    torch.multiprocessing.spawn(run_rank, (main,), ranks)
