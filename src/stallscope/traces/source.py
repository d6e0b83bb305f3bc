"""An open trace file, with its size limit and its progress."""

from collections.abc import Callable, Iterator
from io import BufferedReader
from pathlib import Path

from stallscope.errors import InputError
from stallscope.run.inputs import InputFile
from stallscope.traces.limits import ANY_RATIO_BYTES, MAX_COMPRESSION_RATIO, MAX_DECOMPRESSED_BYTES

TRUNCATED_AT_START = "is cut off before its first event; copy or record it again"
NOT_A_TRACE = (
    "is not a trace; give the PyTorch profiler's JSON, an SQLite export of Nsight Systems, "
    "or the output of `ncu --csv`"
)


class NoTraceError(InputError):
    """A file is not a trace at all. It is skipped if it was only found in a given folder."""

    def __init__(self, path: Path, reason: str) -> None:
        super().__init__(f"{path} {reason}")
        self.reason = reason


class Source(InputFile):
    """`on_read` is told how many bytes of the file on disk have been read."""

    def __init__(self, path: Path, file: BufferedReader, on_read: Callable[[int], None]) -> None:
        self.name, self.size_bytes = base_name(path), path.stat().st_size
        self._file, self._on_read = file, on_read
        max_bytes = max(ANY_RATIO_BYTES, MAX_COMPRESSION_RATIO * self.size_bytes)
        advice = "if it is a real trace, decompress it first or record a shorter one"
        super().__init__(
            path, file, min(max_bytes, MAX_DECOMPRESSED_BYTES), tolerant=True, if_large=advice
        )
        self.stream = self.utf8()

    def blocks(self) -> Iterator[bytes]:
        for block in super().blocks():
            self._on_read(self._file.tell())
            yield block

    def on_share(self, share: float) -> None:
        """Reports progress for a reader that opens the file by itself."""
        self._on_read(max(self._file.tell(), int(share * self.size_bytes)))


def base_name(path: Path) -> str:
    """A file's name may be any bytes, and a manifest is UTF-8."""
    return path.name.encode(errors="replace").decode()
