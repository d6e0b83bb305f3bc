"""Writes an export whole or not at all, and never over a file that holds anything else."""

import filecmp
import itertools
import os
import sys
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, suppress
from pathlib import Path

from stallscope.errors import InputError
from stallscope.run.experiment import PROOF_FILE
from stallscope.run.manifest import MANIFEST_FILE
from stallscope.run.stored import command_of
from stallscope.run.tuning import TABLE_FILE
from stallscope.run.watch import SUMMARY_FILE

STDOUT = Path("-")
# Inside a run, and no part of it.
EXPORTS_DIRECTORY = "exports"

_GZIP = 16 + zlib.MAX_WBITS
# A run that lacks one of these would take a new file of that name for its own.
_READ_BY_RUNS = (
    "*.arrows",
    MANIFEST_FILE,
    PROOF_FILE,
    SUMMARY_FILE,
    TABLE_FILE,
    "trial-*.json",
    "validation.json",
)


def write_files(contents: Mapping[Path, Iterable[bytes]], *, keep_old: bool) -> list[str]:
    """No file gets its name before all are complete. Returns warnings.

    A different file of that name is an error, or with `keep_old` is renamed.
    """
    if STDOUT in contents:
        sys.stdout.buffer.writelines(contents[STDOUT])
        sys.stdout.buffer.flush()
        return []
    try:
        with ExitStack() as undo:
            drafts: dict[Path, Path] = {}
            others: list[Path] = []
            for file, pieces in contents.items():
                target = check_target(file)
                _make_directories(target.parent, undo)
                drafts[target] = draft = target.with_name(f".export-{os.getpid()}-{len(drafts)}")
                with draft.open("xb") as stream:
                    undo.callback(draft.unlink, missing_ok=True)
                    stream.writelines(pieces)
                if _differs(target, draft):
                    if not keep_old:
                        raise already_exists_error(file)
                    others.append(target)
            warnings = list(map(rename_to_old, others))
            for target, draft in drafts.items():
                draft.replace(target)
            undo.pop_all()
    except OSError as error:
        raise InputError(f"cannot write {file}: {error.strerror}; choose another --out") from error
    return warnings


def already_exists_error(file: Path) -> InputError:
    return InputError(
        f"{file} already exists and holds something else; remove it, or choose another --out"
    )


def rename_to_old(file: Path) -> str:
    """Returns the warning for the user."""
    names = (file.with_name(f"{file.name}.old-{number}") for number in itertools.count(1))
    kept = file.rename(next(name for name in names if not os.path.lexists(name)))
    return f"The earlier {file.name} may hold your own work, so it is kept as {kept.name}."


def gzipped(pieces: Iterable[bytes]) -> Iterator[bytes]:
    packer = zlib.compressobj(3, wbits=_GZIP)
    yield from map(packer.compress, pieces)
    yield packer.flush()


def check_target(file: Path) -> Path:
    """Returns where it leads, through any link."""
    if file.exists() and not file.is_file():
        raise InputError(f"{file} is not an ordinary file; give --out a file's name, or -")
    target = Path(os.path.realpath(file))
    run = next(filter(command_of, target.parents), None)
    if run is None or target.is_relative_to(run / EXPORTS_DIRECTORY):
        return target
    if target.exists() or any(map(target.match, _READ_BY_RUNS)):
        raise InputError(f"{file} may be a file of the run {run}; choose another --out")
    return target


def _differs(target: Path, draft: Path) -> bool:
    """An empty file, as from `mktemp`, has nothing to lose."""
    # Its cache would take a draft of an earlier export for this one.
    filecmp.clear_cache()
    filled = target.exists() and target.stat().st_size > 0
    return filled and not filecmp.cmp(target, draft, shallow=False)


def _make_directories(directory: Path, undo: ExitStack) -> None:
    for missing in reversed([d for d in (directory, *directory.parents) if not d.exists()]):
        missing.mkdir(exist_ok=True)
        undo.callback(_remove_if_empty, missing)


def _remove_if_empty(directory: Path) -> None:
    with suppress(OSError):
        directory.rmdir()
