"""Gives Python the simulated GPU of tests/simulated_gpu, in a process that has its libraries in LD_PRELOAD."""

import ctypes

IS_LOADED = hasattr(ctypes.CDLL(None), "simulated_gpu_host_waits")


def install():
    if IS_LOADED:
        from simulated import cuda, nccl

        cuda.install()
        nccl.install()
