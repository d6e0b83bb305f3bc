"""Access to a model's files, and the limits on reading them."""

import json
import re
import stat
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from io import BufferedReader
from pathlib import Path
from typing import Annotated, Any, Protocol, TypeVar

import msgspec

from stallscope.errors import InputError
from stallscope.run.inputs import InputFile
from stallscope.units import counted

MAX_HEADER_BYTES = 100 * 2**20
MAX_LAYERS = 1024
MAX_SHARDS = 2000

_LFS_POINTER = b"version https://git-lfs"
_SHARD = re.compile(r"(.*)-\d{5}-of-(\d{5,6})(\.\w+)")

Amount = Annotated[int, msgspec.Meta(ge=0, le=2**24)]
Dimension = Annotated[int, msgspec.Meta(ge=1, le=2**24)]
T = TypeVar("T")


class Store(Protocol):
    """A folder, or a repository of the hub."""

    def names(self) -> list[str]: ...

    def size(self, name: str) -> int | None: ...

    def open(self, name: str) -> AbstractContextManager[BufferedReader]: ...


class Folder:
    def __init__(self, path: Path) -> None:
        self._path = path

    def names(self) -> list[str]:
        return sorted(entry.name for entry in self._path.iterdir())

    def size(self, name: str) -> int:
        return (self._path / name).stat().st_size

    @contextmanager
    def open(self, name: str) -> Iterator[BufferedReader]:
        path = self._path / name
        # Opening a pipe would wait for ever.
        if not stat.S_ISREG(path.stat().st_mode):
            raise InputError(f"{name} is not a regular file")
        with path.open("rb") as file:
            if not file.peek():
                raise InputError(f"{name} is empty")
            if file.peek().startswith(_LFS_POINTER):
                raise InputError(f"{name} is only a Git LFS pointer; run `git lfs pull`")
            yield file


def read_json(store: Store, name: str, max_bytes: int) -> dict[str, Any]:
    with store.open(name) as file:
        content = InputFile(Path(name), file, max_bytes).read_all()
    try:
        # Not msgspec, which refuses the `Infinity` that real configs have.
        document = json.loads(content.decode())
    except (ValueError, RecursionError) as error:
        raise InputError(f"{name} is not valid JSON: {error}") from error
    return checked(document, dict[str, Any], name)


def checked(document: object, kind: type[T], name: str) -> T:
    try:
        return msgspec.convert(document, kind)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise InputError(f"{name} has a wrong value: {error}") from error


def shards_of(name: str) -> list[str]:
    """All the files of the set that `name` belongs to."""
    if not (match := _SHARD.fullmatch(name)):
        return [name]
    stem, count, suffix = match.groups()
    if not 0 < int(count) <= MAX_SHARDS:
        raise InputError(f"{name} is one of {int(count):,} shards; the limit is {MAX_SHARDS:,}")
    return [f"{stem}-{number:05}-of-{count}{suffix}" for number in range(1, int(count) + 1)]


def require_shards(store: Store, shards: list[str], remedy: str = "") -> None:
    if missing := sorted(set(shards) - set(store.names())):
        count = f"{len(missing)} of {counted(len(shards), 'file')} of weights"
        raise InputError(
            f"{count} {'are' if missing[1:] else 'is'} missing, such as {missing[0][:200]}{remedy}"
        )


def cut_short(store: Store, name: str, needed_bytes: int) -> list[str]:
    """A truncated file is only a caveat, since its header is all that is needed."""
    size = store.size(name)
    cut = size is not None and size < needed_bytes
    return ["A file is shorter than its header says; the figures are for the whole file."] * cut
