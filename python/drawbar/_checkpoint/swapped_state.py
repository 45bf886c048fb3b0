"""A state_dict whose tensors lie in a temporary file, so that rank 0 need not hold the whole model to save it."""

import io
import mmap
from pathlib import Path
from typing import IO, Any, NamedTuple

import torch
from torch import Tensor

ALIGNMENT = 64


class _Place(NamedTuple):
    offset: int
    like: Tensor


class SwappedState:
    def __init__(self, file: IO[bytes]) -> None:
        """The file has no buffer, so that a full disk shows in `add`."""
        self._file = file
        self._map: mmap.mmap | None = None

    def add(self, values: Tensor) -> Any:
        """Writes the tensor to the file, and returns a marker that `mapped` turns into a tensor again."""
        if values.numel() == 0:
            return values
        offset = self._file.seek(-self._file.tell() % ALIGNMENT, io.SEEK_CUR)
        rest = values.reshape(-1).view(torch.uint8).numpy().data
        while rest:
            rest = rest[self._file.write(rest) :]
        return _Place(offset, values.to("meta"))

    def mapped(self, state: dict[str, Any]) -> dict[str, Any]:
        """Turns the markers into tensors that are mapped from the file and outlive it. Tied tensors stay tied."""
        tensors = {}
        for offset, like in {id(one): one for one in state.values() if isinstance(one, _Place)}.values():
            self._map = self._map or mmap.mmap(self._file.fileno(), 0)
            flat = torch.frombuffer(self._map, dtype=like.dtype, count=like.numel(), offset=offset)
            tensors[offset] = flat.view(like.shape)
        return {name: tensors[one.offset] if isinstance(one, _Place) else one for name, one in state.items()}

    def save(self, state: dict[str, Any], path: Path) -> None:
        """Works as torch.save, but the pages of each tensor leave the process once they are written."""
        pages = self._map

        class Writer(io.BufferedWriter):
            def write(self, data: Any) -> int:
                written = super().write(data)
                if pages:
                    pages.madvise(mmap.MADV_DONTNEED)
                return written

        with Writer(io.FileIO(path, "w")) as file:
            torch.save(state, file)
