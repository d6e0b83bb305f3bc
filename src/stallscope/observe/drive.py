"""Measures the drive under a file, where direct reads can do so without touching any cache."""

import errno
import mmap
import os
import re
import resource
import shutil
import stat
from contextlib import suppress
from pathlib import Path

import msgspec

from stallscope.errors import InputError
from stallscope.observe.fio import FioError, read_randomly
from stallscope.observe.residency import resident_pages
from stallscope.run.manifest import MissingSignal
from stallscope.run.storage import DEEP_QUEUE, READ_BYTES, FileReadings

_IN_MEMORY = ("tmpfs", "ramfs", "hugetlbfs", "devtmpfs")
_MIN_BYTES = 2**20
_MAX_EXTENTS = 10_000
_TRIAL_READS = 16
_OTHER_FILE = "name a large file on the drive that matters"
_INSTALL = "install it, as with `apt install fio` or `dnf install fio`"


class _Unreadable(Exception):
    def __init__(self, reason: str, unlock: str = _OTHER_FILE) -> None:
        super().__init__(reason)
        self.missing = MissingSignal("random reads", reason, unlock)


def measure_file(path: Path, seconds: float) -> FileReadings:
    try:
        # Opening a device or a pipe can have effects of its own.
        if not stat.S_ISREG(path.stat().st_mode):
            raise InputError(f"{path} is not a regular file; name one, such as a model's weights")
        descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    try:
        readings = _describe_file(path, descriptor)
        try:
            return _with_reads(readings, descriptor, seconds)
        except _Unreadable as error:
            return msgspec.structs.replace(readings, missing=(*readings.missing, error.missing))
    finally:
        os.close(descriptor)


def _describe_file(path: Path, descriptor: int) -> FileReadings:
    if not (size_bytes := os.fstat(descriptor).st_size):
        raise InputError(f"{path} is empty")
    pages = _resident(descriptor)
    unseen = MissingSignal(
        "residency",
        "Linux tells it only to the owner of a file that can be mapped",
        "run as its owner or as root",
    )
    return FileReadings(
        file=os.fsencode(path).decode(errors="replace"),
        size_bytes=size_bytes,
        filesystem=_filesystem(descriptor),
        resident_share=sum(pages) / len(pages) if pages else None,
        missing=() if pages else (unseen,),
    )


def _with_reads(readings: FileReadings, descriptor: int, seconds: float) -> FileReadings:
    if readings.filesystem in _IN_MEMORY:
        raise _Unreadable(f"the file is on {readings.filesystem}, which is memory")
    if readings.size_bytes < _MIN_BYTES:
        raise _Unreadable("the file is under 1 MiB")
    if len(extent := _longest_extent(descriptor, readings.size_bytes)) < _MIN_BYTES:
        raise _Unreadable("the file is sparse, and reading a hole reaches no drive")
    if not (fio := shutil.which("fio")):
        raise _Unreadable("fio is not installed", _INSTALL)
    reached_device = _try_direct(descriptor, extent)
    try:
        reads = [read_randomly(fio, descriptor, extent, n, seconds) for n in (1, DEEP_QUEUE)]
    except FioError as error:
        raise _Unreadable(str(error), "check that fio runs here with --ioengine=libaio") from error
    return msgspec.structs.replace(
        readings, tested_bytes=len(extent), reached_device=reached_device, reads=tuple(reads)
    )


def _resident(descriptor: int) -> bytes:
    with suppress(OSError):
        return resident_pages(f"/proc/self/fd/{descriptor}") or b""
    return b""


def _filesystem(descriptor: int) -> str | None:
    with suppress(OSError):
        about = Path(f"/proc/self/fdinfo/{descriptor}").read_bytes()
        mounts = Path("/proc/self/mountinfo").read_bytes()
        mount = re.search(rb"^mnt_id:\s*(\d+)", about, re.M)
        if mount and (found := re.search(rb"^%s .*? - (\S+)" % mount[1], mounts, re.M)):
            return found[1].decode(errors="replace")
    return None


def _longest_extent(descriptor: int, size_bytes: int) -> range:
    """The longest range without a hole, aligned to the read size."""
    longest, end = range(0), 0
    try:
        for _ in range(_MAX_EXTENTS):
            start = os.lseek(descriptor, end, os.SEEK_DATA)
            end = os.lseek(descriptor, start, os.SEEK_HOLE)
            longest = max(
                longest, range(start + -start % READ_BYTES, end - end % READ_BYTES), key=len
            )
    except OSError as error:
        # ENXIO is the end of the data; anything else, a filesystem that cannot tell.
        if error.errno != errno.ENXIO:
            return range(size_bytes - size_bytes % READ_BYTES)
    return longest


def _try_direct(descriptor: int, extent: range) -> bool:
    """Whether a few direct reads count as I/O. Some filesystems take O_DIRECT and ignore it."""
    before, blocks = _resident(descriptor), _blocks_read()
    # Of a large file, residency is sampled; its first pages always are.
    first = range(0, min(len(before), 256) * mmap.PAGESIZE, mmap.PAGESIZE)
    cold = [at for at, held in zip(first, before, strict=False) if not held and at in extent]
    offsets = cold[:_TRIAL_READS] or extent[::READ_BYTES][:_TRIAL_READS]
    try:
        direct = os.open(f"/proc/self/fd/{descriptor}", os.O_RDONLY | os.O_DIRECT)
        with os.fdopen(direct, "rb", 0), mmap.mmap(-1, READ_BYTES) as aligned:
            os.posix_fadvise(direct, 0, 0, os.POSIX_FADV_RANDOM)
            for offset in offsets:
                os.preadv(direct, [aligned], offset)
    except OSError as error:
        raise _Unreadable(f"its filesystem refuses direct reads ({error.strerror})") from error
    after = _resident(descriptor)
    if cold and after and all(after[offset // mmap.PAGESIZE] for offset in offsets):
        raise _Unreadable("its filesystem sends direct reads through the page cache")
    return _blocks_read() > blocks


def _blocks_read() -> int:
    return resource.getrusage(resource.RUSAGE_THREAD).ru_inblock
