"""Which devices of which hosts a job gets: the hostfile, --include and --exclude."""

import re
from pathlib import Path

from drawbar._errors import InputError

MOST_BYTES = 1 << 20
MOST_SLOTS = 256

Hosts = dict[str, list[int]]


def read_hostfile(file: Path) -> Hosts:
    try:
        with file.open(encoding="utf-8-sig") as opened:
            text = opened.read(MOST_BYTES + 1)
    except (OSError, UnicodeError) as error:
        raise InputError(f"{file}: cannot read this hostfile as UTF-8 text: {error}") from None
    if len(text) > MOST_BYTES:
        raise InputError(f"{file}: a hostfile can have 1 MiB at most")
    hosts: Hosts = {}
    for number, line in enumerate(text.split("\n"), 1):
        if not (entry := line.partition("#")[0].strip()):
            continue
        # Open MPI's hostfiles have further words, such as max_slots.
        match = re.fullmatch(r"(\S+)\s+slots=([0-9]{1,3})(?:\s.*)?", entry)
        if not match or match[1] in hosts or not 0 < int(match[2]) <= MOST_SLOTS:
            raise InputError(f"{file}:{number}: write each host once, as `NAME slots=N`, with N from 1 to {MOST_SLOTS}")
        hosts[match[1]] = list(range(int(match[2])))
    if not hosts:
        raise InputError(f"{file}: it names no host; write a line like `NAME slots=8`")
    return hosts


def select(hosts: Hosts, include: str, exclude: str) -> Hosts:
    """Applies --include or --exclude, such as "first@second:0,2". A host without numbers stands for all its slots."""
    named: Hosts = {}
    for part in filter(None, (include or exclude).split("@")):
        match = re.fullmatch(r"([^:]+)(?::([0-9]{1,3}(?:,[0-9]{1,3})*))?", part)
        if not match or match[1] not in hosts:
            raise InputError(f'"{part}" names none of the hosts {", ".join(hosts)}; write HOST or HOST:0,1')
        slots = [int(slot) for slot in match[2].split(",")] if match[2] else hosts[match[1]]
        if missing := set(slots) - set(hosts[match[1]]):
            raise InputError(f"{match[1]} has no slot {min(missing)}; it has {hosts[match[1]]}")
        named.setdefault(match[1], []).extend(slots)
    chosen = {
        host: [slot for slot in slots if (slot in named.get(host, ())) == bool(include)]
        for host, slots in hosts.items()
    }
    if not any(chosen.values()):
        raise InputError("--include or --exclude leaves no slot; name others")
    return {host: slots for host, slots in chosen.items() if slots}
