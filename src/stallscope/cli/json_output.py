"""The JSON that is no part of a run: that of a failure, and of a command that stores none."""

from pathlib import Path

import msgspec

from stallscope.errors import InputError
from stallscope.run.documents import pretty_json


class NoRun(msgspec.Struct, frozen=True, kw_only=True):
    """With exit status 3, if nothing was recorded. Its lists are empty."""

    # A script finds the keys of a result all the same.
    run: None = None
    stages: tuple[()] = ()
    warnings: tuple[str, ...] = ()
    budget: tuple[()] = ()
    findings: tuple[()] = ()
    limit: None = None
    not_seen: tuple[str, ...] = ()
    steps: int = 0
    error: str


def write_result(result: object, file: Path) -> None:
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        with file.open("xb") as stream:
            stream.write(pretty_json(result))
    except OSError as error:
        raise InputError(f"cannot write {file}: {error.strerror}") from error
