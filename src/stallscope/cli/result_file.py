"""Writes the result of a command that stores no run."""

from pathlib import Path

import msgspec

from stallscope.errors import InputError


def write_result(result: object, file: Path) -> None:
    try:
        file.parent.mkdir(parents=True, exist_ok=True)
        with file.open("xb") as stream:
            stream.write(msgspec.json.format(msgspec.json.encode(result)) + b"\n")
    except OSError as error:
        raise InputError(f"cannot write {file}: {error.strerror}") from error
