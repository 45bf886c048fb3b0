"""Keeps the state of an optimizer that runs in Python in files, for "offload_optimizer" to NVMe."""

import ctypes
import mmap
import os
import tempfile
from collections.abc import Callable

import torch
from torch import Tensor
from torch.utils import _pytree as pytree

from drawbar._config.resolved import ResolvedKeys
from drawbar._errors import Error
from drawbar._optim.foreign import ForeignOptimizer
from drawbar._zero.shares import is_only_user

# A smaller tensor is not worth a mapping, of which a process has only so many.
LEAST_SWAPPED_BYTES = 1 << 16
_libc = ctypes.CDLL(None)


def with_swapped_state(foreign: ForeignOptimizer, config: ResolvedKeys) -> Callable[[], None]:
    """Returns its `step`, followed by a move of the state to files. The optimizer goes on using it as mapped memory."""
    if not (folder := config.get("zero_optimization.offload_optimizer.nvme_path")):
        return foreign.step
    folder = os.path.abspath(folder)

    def step_and_swap() -> None:
        foreign.step()
        with foreign.own_state():
            tensors = pytree.tree_leaves(list(foreign.optimizer.state.values()))
        for tensor in tensors:
            if type(tensor) is Tensor and tensor.is_cpu and tensor.layout == torch.strided:
                _swap_out(tensor, folder)

    return step_and_swap


def _swap_out(tensor: Tensor, folder: str) -> None:
    storage = tensor.untyped_storage()
    if storage.filename is None and storage.nbytes() >= LEAST_SWAPPED_BYTES and is_only_user(tensor):
        storage = _mapped_copy(storage, folder)
        tensor.data = tensor.new_empty(0).set_(storage, int(tensor.storage_offset()), tensor.shape, tensor.stride())
    if storage.filename is not None:
        _libc.madvise(ctypes.c_void_p(storage.data_ptr()), ctypes.c_size_t(storage.nbytes()), mmap.MADV_DONTNEED)


def _mapped_copy(storage: torch.UntypedStorage, folder: str) -> torch.UntypedStorage:
    try:
        with tempfile.TemporaryFile(dir=folder) as file:
            # Without the space reserved, a full disk would be a signal in the optimizer's next write.
            os.posix_fallocate(file.fileno(), 0, storage.nbytes())
            mapped = torch.from_file(
                f"/proc/self/fd/{file.fileno()}", True, storage.nbytes(), dtype=torch.uint8, device="cpu"
            )
    except OSError as error:
        raise Error(
            f'{folder}: cannot store the optimizer\'s state: {error.strerror}; name another "nvme_path"'
        ) from None
    mapped.untyped_storage().copy_(storage)
    return mapped.untyped_storage()
