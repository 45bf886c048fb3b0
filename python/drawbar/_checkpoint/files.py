"""Writes files so that a crash cannot leave half of one."""

import os
import secrets
from collections.abc import Callable
from pathlib import Path

Folder = str | os.PathLike[str]


def replace_file(file: Path, write: Callable[[Path], object]) -> None:
    """A crash leaves the old file or the new one, and so do several ranks that write it at once."""
    draft = file.with_name(f"{file.name}.{secrets.token_hex(4)}.part")
    try:
        write(draft)
        with draft.open("rb") as written:
            os.fsync(written)
        draft.replace(file)
    finally:
        draft.unlink(missing_ok=True)


def sync_tree(folder: Path) -> None:
    """Waits until all that lies in the folder is on the disk."""
    for path in folder, *folder.rglob("*"):
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
