"""Writes a run so that it can be read at any moment, whatever happens to the recorder."""

import os
import secrets
import time
import zlib
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec

from stallscope.errors import InputError
from stallscope.run.documents import replace_file
from stallscope.run.manifest import MANIFEST_FILE, Ending, FileChecksum, Manifest, MissingSignal
from stallscope.run.row_buffer import RowBuffer
from stallscope.run.schema import file_name, record_batch
from stallscope.run.tables import Row

# Held from the start and freed at the end, so that a full disk has room for the last manifest.
_RESERVE_FILE = ".reserve"
_RESERVE_BYTES = 32 * 1024


def new_run_path() -> Path:
    return Path("stallscope-runs", f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(2)}")


def check_unused(path: Path) -> None:
    try:
        used = path.exists() and (not path.is_dir() or any(path.iterdir()))
    except OSError as error:
        raise InputError(f"cannot write a run to {path}: {error.strerror}") from error
    if used:
        raise InputError(f"{path} already exists and is never overwritten; choose another --out")
    # Fail now, and not after a server has taken minutes to start.
    nearest = next(filter(os.path.lexists, (path, *path.absolute().parents)))
    if not (nearest.is_dir() and os.access(nearest, os.W_OK | os.X_OK)):
        raise InputError(f"cannot write a run to {path}: {nearest} is no writable directory")


@contextmanager
def creating_run(path: Path) -> Iterator[None]:
    check_unused(path)
    try:
        path.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        raise InputError(f"cannot write a run to {path}: {error.strerror}") from error


def encode_rows(row_type: type[Row], rows: Sequence[Row], *, opening: bool) -> bytes:
    """The bytes to append to a table's file. `opening` adds the schema, for an empty file."""
    batch = record_batch(row_type, rows)
    return b"".join([batch.schema.serialize() if opening else b"", batch.serialize()])


class RunWriter:
    """Any thread may `emit`. Writes run on their own thread, where Ctrl-C cannot interrupt them."""

    def __init__(self, path: Path, manifest: Manifest) -> None:
        self.path = path
        self.error: OSError | None = None
        self.manifest = manifest
        self._pending = RowBuffer()
        self.emit = self._pending.emit
        self._written: dict[str, FileChecksum] = {}
        self._disk = ThreadPoolExecutor(1, thread_name_prefix="writer")
        with creating_run(path):
            # Exclusive, so that of two recorders given one directory only the first gets it.
            with (path / _RESERVE_FILE).open("xb") as reserve:
                reserve.write(os.urandom(_RESERVE_BYTES))
            self._write_manifest(manifest)

    def flush(self) -> None:
        """Append what was emitted. After a failed write, `error` is set and no more is tried."""
        self._disk.submit(self._flush).result()

    def amend(self, **fields: object) -> None:
        """Updates the manifest during the run, as with a search's stages or a lost host."""
        self._disk.submit(self._amend, fields).result()

    def close(self, ending: Ending, missing: tuple[MissingSignal, ...] = ()) -> None:
        with self._disk:
            self._disk.submit(self._close, ending, missing).result()

    def _amend(self, fields: dict[str, object]) -> None:
        self.manifest = msgspec.structs.replace(self.manifest, **fields)
        try:
            self._write_manifest(self.manifest)
        except OSError as error:
            self.error = error

    def _flush(self) -> None:
        drained = self._pending.drain()
        if self.error:
            return
        try:
            for row_type, rows in drained.items():
                self._append(row_type, rows)
        except OSError as error:
            self.error = error

    def _close(self, ending: Ending, missing: tuple[MissingSignal, ...]) -> None:
        self._flush()
        final = msgspec.structs.replace(
            self.manifest,
            ending=Ending.WRITE_FAILED if self.error else ending,
            missing=self.manifest.missing + missing,
            tables=self._written,
        )
        # If this fails too, the first manifest stays, and it already says that the run was cut.
        with suppress(OSError):
            (self.path / _RESERVE_FILE).unlink()
            self._write_manifest(final)

    def _append(self, row_type: type[Row], rows: list[Row]) -> None:
        before = self._written.get(row_type.table, FileChecksum())
        data = encode_rows(row_type, rows, opening=not before.size_bytes)
        with (self.path / file_name(row_type)).open("ab") as file:
            file.write(data)
        self._written[row_type.table] = FileChecksum(
            before.size_bytes + len(data), zlib.crc32(data, before.crc32)
        )

    def _write_manifest(self, manifest: Manifest) -> None:
        replace_file(self.path / MANIFEST_FILE, manifest, pretty=True)
