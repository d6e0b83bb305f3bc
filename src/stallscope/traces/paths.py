"""Expands the given paths into trace files."""

import os
import re
import stat
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import islice
from pathlib import Path

from stallscope.errors import InputError
from stallscope.traces.limits import MAX_FILES, MAX_FOLDER_DEPTH


@dataclass(frozen=True)
class Candidate:
    """`folders` are the given paths that it was found in.

    A file that was `named` must be a trace.
    """

    path: Path
    size_bytes: int
    named: bool
    folders: tuple[Path, ...]
    repeats_others: bool = False


def find_files(paths: Sequence[Path]) -> list[Candidate]:
    found: dict[tuple[int, int], Candidate] = {}
    for path in paths:
        try:
            for file in islice(_files(path), MAX_FILES + 1):
                status = file.stat()
                new = Candidate(file, status.st_size, False, ())
                old = found.get((status.st_dev, status.st_ino), new)
                found[status.st_dev, status.st_ino] = Candidate(
                    old.path, old.size_bytes, old.named or file == path, (*old.folders, path)
                )
        except FileNotFoundError as error:
            raise InputError(f"{path} does not exist; give a trace or a folder of them") from error
        except OSError as error:
            raise InputError(f"cannot read {error.filename}: {error.strerror}") from error
        if len(found) > MAX_FILES:
            raise InputError(f"there are over {MAX_FILES} files in {path}; name the traces in it")
    files = [candidate.path for candidate in found.values()]
    return [
        replace(each, repeats_others=not each.named and _merged_from(each.path, files))
        for each in found.values()
    ]


def _merged_from(path: Path, files: list[Path]) -> bool:
    """SGLang writes `merged-ID.trace.json.gz` beside each rank's `ID-TP-0.trace.json.gz`."""
    found = re.match(r"merged-(.+)\.trace\.json", path.name)
    return found is not None and any(
        file.parent == path.parent and file.name.startswith(f"{found[1]}-TP-") for file in files
    )


def _files(path: Path) -> Iterator[Path]:
    mode = path.stat().st_mode
    if stat.S_ISDIR(mode):
        return _walk(path, MAX_FOLDER_DEPTH)
    if not stat.S_ISREG(mode):
        raise InputError(f"{path} is a pipe or a device; save the trace to a file and give that")
    return iter([path])


def _walk(folder: Path, depth: int) -> Iterator[Path]:
    for entry in sorted(folder.iterdir(), key=_natural_order):
        if entry.name.startswith("."):
            continue
        if entry.is_file():
            yield entry
        elif depth and _worth_entering(entry):
            yield from _walk(entry, depth - 1)


def _worth_entering(entry: Path) -> bool:
    """Runs are written below the working directory, which may be the folder of traces."""
    readable = entry.is_dir() and os.access(entry, os.R_OK | os.X_OK)
    return readable and not entry.is_symlink() and not any(entry.glob("*.arrows"))


def _natural_order(path: Path) -> str:
    return re.sub(r"\d+", lambda number: number[0].zfill(20), path.name)
