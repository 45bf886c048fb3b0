"""The files of a checkpoint that DeepSpeed has written. They are only ever read."""

import contextlib
import functools
import re
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from drawbar._checkpoint import pickles
from drawbar._errors import InputError

MODEL_FILE = "mp_rank_00_model_states.pt"
UNIVERSAL_FILE = "zero/optimizer_state.pt"


class DeepSpeedFiles:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.load = functools.cache(functools.partial(_load, folder))
        self.is_universal = (folder / "zero").is_dir()
        self.has_file_per_rank = not self.has(MODEL_FILE) and any(folder.glob("zero_pp_rank_*_model_states.pt"))

    def has(self, name: str) -> bool:
        return (self.folder / name).exists()

    def has_partitions(self) -> bool:
        return any(self.folder.glob("*zero_pp_rank_*_optim_states.pt"))

    def model_file(self, rank: int = 0) -> str:
        """At stage 3 each rank has its own."""
        return f"zero_pp_rank_{rank}_{MODEL_FILE}" if self.has_file_per_rank else MODEL_FILE

    def model(self, rank: int = 0) -> dict[str, Any]:
        states: dict[str, Any] = self.load(self.model_file(rank))
        return states

    def optimizer(self, rank: int) -> dict[str, Any]:
        prefix = "bf16_" if self._is_bf16 else ""
        states: dict[str, Any] = self.load(f"{prefix}zero_pp_rank_{rank}_mp_rank_00_optim_states.pt")
        return dict(states["optimizer_state_dict"])

    @functools.cached_property
    def _is_bf16(self) -> bool:
        return any(self.folder.glob("bf16_zero_pp_rank_*_optim_states.pt"))

    @contextlib.contextmanager
    def as_damage(self) -> Iterator[None]:
        """Within this, a key or a value that is not as expected is the files' fault."""
        try:
            yield
        except InputError:
            raise
        except (LookupError, TypeError, ValueError, AttributeError, RuntimeError, ArithmeticError) as error:
            raise InputError(
                f"{self.folder}: its files do not fit together as those of DeepSpeed 0.16 or later do "
                f"({type(error).__name__}: {error}); restore them from a copy, or load another checkpoint"
            ) from error

    def verify(self, rank: int = 0, ranks: int = 1) -> None:
        """Checks this rank's share of the files against their checksums, which torch's loader does not do."""
        for file in sorted([*self.folder.glob("*_states.pt"), *self.folder.glob("zero/**/*.pt")])[rank::ranks]:
            try:
                with zipfile.ZipFile(file) as archive:
                    # torch can be told to write no checksums.
                    damaged = archive.testzip() if any(entry.CRC for entry in archive.infolist()) else None
                    first_name = archive.namelist()[0].partition("/")[0]
            except Exception as error:
                raise _unreadable(file, error) from None
            # An archive has the name that it was saved under, and nothing else in it tells its rank.
            if _ranks_in(first_name) not in ([], _ranks_in(file.name)):
                raise _unreadable(file, f"it is a copy of {first_name}.pt")
            if damaged:
                raise _unreadable(file, f'its part "{damaged}" does not match its checksum')


def _ranks_in(name: str) -> list[str]:
    return re.findall(r"(?:pp_rank|expert)_\d+", name)


def _load(folder: Path, name: str) -> Any:
    if not (file := folder / name).exists():
        raise InputError(f"{file}: this file of the checkpoint is missing; copy it here, from each host if need be")
    try:
        return pickles.load(file)
    except Exception as error:
        raise _unreadable(file, error) from None


def _unreadable(file: Path, fault: object) -> InputError:
    # Before the cause, torch advises to load the file without restrictions.
    cause = str(fault).rpartition("WeightsUnpickler error:")[2].strip().partition("\n")[0]
    return InputError(f"{file}: cannot read it: {cause}; restore it from a copy, or load another checkpoint")
