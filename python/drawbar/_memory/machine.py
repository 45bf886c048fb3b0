"""How much memory this process has and can get, and sizes as people write them."""

import contextlib
import re
from pathlib import Path

from drawbar._errors import InputError


def _kilobytes_in(file: str, key: str) -> int:
    return 1024 * int(re.findall(rf"^{key}:\s*(\d+)", Path(file).read_text(), re.MULTILINE)[0])


def resident_bytes() -> int:
    return _kilobytes_in("/proc/self/status", "VmRSS")


def free_bytes() -> int:
    """Returns what the host has available, or less under the limit of a container or of a Slurm job."""
    free = _kilobytes_in("/proc/meminfo", "MemAvailable")
    for own in re.findall(r"^0::/(.*)", Path("/proc/self/cgroup").read_text(), re.MULTILINE):
        for group in (Path("/sys/fs/cgroup", folder) for folder in (own, *Path(own).parents)):
            # A group without a limit has "max" there, or no such file. Its cached files count as free.
            with contextlib.suppress(OSError, ValueError):
                used = dict(map(str.split, (group / "memory.stat").read_text().splitlines()))
                free = min(free, int((group / "memory.max").read_text()) - int(used["anon"]) - int(used["shmem"]))
    return free


def parse_bytes(text: str) -> int:
    found = re.fullmatch(r"\s*(\d{1,15}\.?\d*|\.\d+)\s*([kmgt])(i?)b?\s*", text, re.IGNORECASE)
    if not found:
        raise InputError(f'--memory: "{text}" is no size; write a number and a unit, such as 1.5GB or 900MiB')
    return int(float(found[1]) * (1024 if found[3] else 1000) ** ("kmgt".index(found[2].lower()) + 1))


def show_bytes(size: int) -> str:
    return f"{size / 1e9:.2f} GB"
