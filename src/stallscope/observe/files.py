"""Reads the kernel's small text files, which vanish when a process or a cgroup does."""

import os
import re
from contextlib import suppress
from pathlib import Path

_SIZE = re.compile(r"^(\w+):\s+(\d+) kB$", re.MULTILINE)


def read(path: str) -> str:
    """The file's text, or an empty string if it is gone or not ours to read."""
    try:
        descriptor = os.open(path, os.O_RDONLY)
    except OSError:
        return ""
    try:
        return os.read(descriptor, 2**17).decode(errors="replace")
    except OSError:
        return ""
    finally:
        os.close(descriptor)


def read_all(path: str) -> str:
    """Like `read`, for a file that takes more than one read, such as a process's `maps`."""
    try:
        return Path(path).read_text(errors="replace")
    except OSError:
        return ""


def counters(text: str) -> dict[str, int]:
    """The lines of the form `name 12` or `name: 12`."""
    pairs = (line.split() for line in text.splitlines())
    return {
        pair[0].rstrip(":"): int(pair[1])
        for pair in pairs
        if len(pair) == 2 and pair[1].isdecimal()
    }


def sizes(text: str) -> dict[str, int]:
    """The lines of the form `name: 12 kB`, in bytes."""
    return {name: int(kb) * 1024 for name, kb in _SIZE.findall(text)}


def numbered_entries(directory: str) -> list[int]:
    try:
        return [int(name) for name in os.listdir(directory) if name.isdecimal()]  # noqa: PTH208
    except OSError:
        return []


def opened_by(pid: int) -> set[str]:
    """Paths are as the process sees them. Only root can list another user's."""
    opened = set()
    for descriptor in numbered_entries(f"/proc/{pid}/fd"):
        with suppress(OSError):
            opened.add(str(Path(f"/proc/{pid}/fd/{descriptor}").readlink()))
    return opened


def process_name(pid: int) -> str:
    return read(f"/proc/{pid}/comm").removesuffix("\n")


def as_seen_by(pid: int, path: Path) -> Path:
    """Through the process's own root and directory, which differ in a container."""
    return Path(f"/proc/{pid}/root{path}") if path.root else Path(f"/proc/{pid}/cwd", path)
