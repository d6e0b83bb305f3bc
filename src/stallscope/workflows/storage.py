"""The Python API for a file and the drive under it."""

import os
import sys
from pathlib import Path

from stallscope.diagnosis.storage import Storage, judge_storage
from stallscope.errors import InputError

_MIN_S, _MAX_S = 0.1, 3600


def storage(file: str | os.PathLike[str], *, seconds: float = 5) -> Storage:
    """Say how much of `file` is in memory, and what prefetching scattered pages of it would gain.

    It is read at each of two depths for `seconds`. Neither it nor the page cache is changed.
    """
    if not _MIN_S <= seconds <= _MAX_S:
        raise InputError(f"--seconds must be between {_MIN_S} and {_MAX_S}")
    if not sys.platform.startswith("linux"):
        raise InputError("storage works on Linux only")
    from stallscope.observe.drive import measure_file

    return judge_storage(measure_file(Path(file), seconds))
