"""Opens a user's file: decompresses it, decodes it by its byte order mark, and limits its size."""

import bz2
import codecs
import gzip
import io
import lzma
import mmap
import re
import shutil
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import webencodings

from stallscope.errors import InputError

_DECOMPRESSORS: dict[bytes, Callable[[io.BufferedReader], Any]] = {
    rb"\x1f\x8b": gzip.open,
    rb"\xfd7zXZ\0": lzma.open,
    rb"BZh\d(?:1AY|\x17rE)": bz2.open,
}
_BLOCK_BYTES = 2**16


class InputFile:
    """Read it once, through `blocks`, `utf8` or `text`. `head` is its first block.

    `max_bytes` limits the decompressed size, and `if_large` is the advice beyond it. A `tolerant`
    reader gets a `truncated` file as far as it goes, and U+FFFD for invalid text.
    """

    def __init__(
        self,
        path: Path,
        file: io.BufferedReader,
        max_bytes: int,
        *,
        tolerant: bool = False,
        if_large: str = "",
    ) -> None:
        self.path, self.truncated = path, False
        self._max_bytes, self._tolerant, self._if_large = max_bytes, tolerant, if_large
        # Without tolerance, invalid UTF-8 passes through for the parser to name its line.
        self._errors = "replace" if tolerant else "surrogateescape"
        start = file.peek(8)
        opener = next((use for at, use in _DECOMPRESSORS.items() if re.match(at, start)), None)
        self.compressed = opener is not None
        self._stream = opener(file) if opener else file
        self.head = self._read_block()

    def blocks(self) -> Iterator[bytes]:
        """Decompressed, but not decoded."""
        block, total_bytes = self.head, 0
        while block:
            self.check_size(total_bytes := total_bytes + len(block))
            yield block
            block = self._read_block()

    def utf8(self) -> io.BufferedReader:
        """The text as UTF-8 with no byte order mark, for parsers that take bytes."""
        return io.BufferedReader(BlockReader(self._transcoded()), _BLOCK_BYTES)

    def text(self) -> io.TextIOWrapper:
        return io.TextIOWrapper(self.utf8(), "utf-8", self._errors)

    def read_all(self) -> bytes:
        # Grows one buffer, where `read` would hold the file twice while joining its blocks.
        shutil.copyfileobj(self.utf8(), content := io.BytesIO())
        return content.getvalue()

    def map_all(self) -> tuple[bytes | mmap.mmap, int]:
        """Like `read_all`, with where the text starts. Plain UTF-8 is mapped, to save memory."""
        text = self.head.removeprefix(codecs.BOM_UTF8)
        if self.compressed or not (text and text[:1].isascii()):
            return self.read_all(), 0
        mapped = mmap.mmap(self._stream.fileno(), 0, access=mmap.ACCESS_READ)
        return mapped, len(self.head) - len(text)

    def check_size(self, size_bytes: int) -> None:
        if size_bytes > (most := self._max_bytes):
            verb = "decompresses to" if self.compressed else "is"
            limit = f"{most >> 20:,} MiB" if most % 2**30 else f"{most >> 30} GiB"
            advice = self._if_large and f"; {self._if_large}"
            raise InputError(f"{self.path} {verb} over the limit of {limit}{advice}")

    def _transcoded(self) -> Iterator[bytes]:
        try:
            for text in webencodings.iter_decode(self.blocks(), "utf-8", self._errors)[0]:
                yield text.encode(errors=self._errors)
        except UnicodeError as error:
            raise self._damaged(error) from error

    def _read_block(self) -> bytes:
        block = b""
        try:
            # `read` would discard what it had decompressed before the end of a truncated file.
            while not self.truncated and (part := self._stream.read1(_BLOCK_BYTES - len(block))):
                block += part
        except EOFError as error:
            if not self._tolerant:
                raise self._damaged(error) from error
            self.truncated = True
        except (zlib.error, lzma.LZMAError, OSError) as error:
            raise self._damaged(error) from error
        return block

    def _damaged(self, error: Exception) -> InputError:
        return InputError(f"{self.path} is damaged ({error}); save or copy it again")


class BlockReader(io.RawIOBase):
    """A raw stream over an iterator of blocks. An empty block ends it."""

    def __init__(self, blocks: Iterator[bytes]) -> None:
        self._blocks, self._pending = blocks, io.BytesIO()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if count := self._pending.readinto(buffer):
            return count
        self._pending = io.BytesIO(next(self._blocks, b""))
        return self._pending.readinto(buffer)


@contextmanager
def open_input(
    path: Path, max_bytes: int, *, tolerant: bool = False, if_large: str = ""
) -> Iterator[InputFile]:
    """Raises InputError for a file that is unreadable, damaged or too large."""
    try:
        file = path.open("rb")
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read {path}: {getattr(error, 'strerror', error)}") from error
    with file:
        opened = InputFile(path, file, max_bytes, tolerant=tolerant, if_large=if_large)
        opened.check_size(path.stat().st_size)
        yield opened


def plain_suffix(path: Path) -> str:
    """`.csv` for `a.CSV` and for `a.csv.gz`."""
    return Path(re.sub(r"\.(gz|xz|bz2)$", "", path.name.lower())).suffix


def read_input(path: Path, max_bytes: int) -> bytes:
    """A whole text file, as UTF-8."""
    with open_input(path, max_bytes) as file:
        return file.read_all()
