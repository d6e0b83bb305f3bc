"""Files that may hold a command line or a server's output."""

import os
from pathlib import Path
from typing import IO


def open_private(path: Path, mode: str) -> IO[bytes]:
    """If it is created, only its owner can read it. `mode` is a binary one."""
    return open(path, mode, opener=lambda name, flags: os.open(name, flags, 0o600))
