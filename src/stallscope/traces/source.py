"""A file's bytes, unpacked if they are compressed, and as far as they go if it is cut."""

import bz2
import gzip
import lzma
import zlib
from collections.abc import Callable
from io import BufferedIOBase, BufferedReader
from pathlib import Path

from stallscope.errors import InputError
from stallscope.traces.limits import ANY_RATIO_BYTES, MAX_PACKING_RATIO, MAX_UNPACKED_BYTES

CUT_TOO_EARLY = "is cut off before its first event; copy or record it again"
NOT_A_TRACE = (
    "is not a trace; give the PyTorch profiler's JSON, an SQLite export of Nsight Systems, "
    "or the output of `ncu --csv`"
)

_UNPACKERS: dict[bytes, Callable[[BufferedReader], BufferedIOBase]] = {
    b"\x1f\x8b": lambda file: gzip.GzipFile(fileobj=file),
    b"\xfd7zXZ\x00": lzma.LZMAFile,
    b"BZh": bz2.BZ2File,
}


class NoTraceError(InputError):
    """A file is not a trace at all. That is no error if it only lay in a folder that was given."""

    def __init__(self, path: Path, reason: str) -> None:
        super().__init__(f"{path} {reason}")
        self.reason = reason


class Source:
    """`on_read` is told how many of the file's own bytes have been read."""

    def __init__(self, path: Path, file: BufferedReader, on_read: Callable[[int], None]) -> None:
        self.path = path
        self.name = base_name(path)
        self.size_bytes = path.stat().st_size
        self._on_read = on_read
        self.cut_short = False
        self._file = file
        start = file.peek(8)
        unpacker = next((use for magic, use in _UNPACKERS.items() if start.startswith(magic)), None)
        self.packed = unpacker is not None
        self._stream = unpacker(file) if unpacker else file
        self._room_bytes = min(
            max(ANY_RATIO_BYTES, MAX_PACKING_RATIO * self.size_bytes), MAX_UNPACKED_BYTES
        )
        self._unpacked_bytes = 0
        self._peeked = b""

    def peek(self, size_bytes: int) -> bytes:
        self._peeked = self.read(size_bytes)
        return self._peeked

    def read(self, size_bytes: int) -> bytes:
        """Nothing at the end. What was peeked at comes first, whatever its size."""
        if self._peeked:
            data, self._peeked = self._peeked, b""
            return data
        try:
            data = self._read(size_bytes)
        except (zlib.error, lzma.LZMAError, OSError) as error:
            raise InputError(f"{self.path} is damaged ({error}); copy it again") from error
        self._unpacked_bytes += len(data)
        if self._unpacked_bytes > self._room_bytes:
            raise InputError(
                f"{self.path} unpacks to over {self._room_bytes // 2**20} MiB, the limit for its "
                "size; if it is a real trace, unpack it first or record a shorter one"
            )
        self._on_read(self._file.tell())
        return data

    def on_share(self, share: float) -> None:
        """For a reader that opens the file by itself."""
        self._on_read(max(self._file.tell(), int(share * self.size_bytes)))

    def _read(self, size_bytes: int) -> bytes:
        parts = []
        try:
            # `read` would drop what it had unpacked when it came to the cut.
            while size_bytes and not self.cut_short and (part := self._stream.read1(size_bytes)):
                parts.append(part)
                size_bytes -= len(part)
        except EOFError:
            self.cut_short = True
        return b"".join(parts)


def base_name(path: Path) -> str:
    """A file's name may be any bytes, and a manifest is UTF-8."""
    return path.name.encode(errors="replace").decode()
