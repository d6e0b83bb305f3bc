"""Tells from its first bytes which reader a file needs, or what to do with it instead."""

import re
from collections.abc import Callable

from stallscope.traces.nsight.compute import read_nsight_compute
from stallscope.traces.nsight.systems import read_nsight_systems
from stallscope.traces.pytorch.reading import read_pytorch
from stallscope.traces.source import NOT_A_TRACE, TRUNCATED_AT_START, NoTraceError, Source
from stallscope.traces.store import FileInfo, Store

Reader = Callable[[Source, Store], FileInfo]

_SQLITE = b"SQLite format 3\0"
_JSON = re.compile(rb'\s*(?:{\s*(?:["}]|$)|\[\s*(?:[]{["]|$|-?[\d.]+\s*,))')
_NSIGHT_COMPUTE = re.compile(rb'^(?:==PROF==|"ID",)', re.MULTILINE)

_SYSTEMS_REPORT = (
    "is a report of Nsight Systems that has not been exported; "
    "run `nsys export --type sqlite FILE` and give the .sqlite file"
)
_PERFETTO = (
    "is a Perfetto trace; give the JSON that the profiler wrote, "
    "or convert it with `traceconv json FILE OUT.json`"
)
_ARCHIVE = "is an archive; unpack it and give the folder"
_BY_SUFFIX = {
    ".nsys-rep": _SYSTEMS_REPORT,
    ".qdrep": _SYSTEMS_REPORT,
    ".qdstrm": (
        "is a raw stream of Nsight Systems; make a report of it with `QdstrmImporter -i FILE`, "
        "and then run `nsys export --type sqlite FILE.nsys-rep`"
    ),
    ".ncu-rep": (
        "is a report of Nsight Compute that has not been exported; "
        "run `ncu --import FILE --csv --page raw > counters.csv` and give that"
    ),
    ".pftrace": _PERFETTO,
    ".perfetto-trace": _PERFETTO,
    ".xlsx": "is a workbook; save it as CSV",
    ".pickle": "is a pickle, such as a memory snapshot; give the profiler's JSON",
}
_BY_MAGIC = {
    rb"NVIDIA Tegra Profiler Report": _SYSTEMS_REPORT,
    rb"NVR\0": _BY_SUFFIX[".ncu-rep"],
    rb"PK\x03\x04|7z\xbc\xaf|.{257}ustar": _ARCHIVE,
    rb"\x28\xb5\x2f\xfd": "is compressed with Zstandard; unpack it with `zstd -d`",
    rb"\x1f\x8b": "is compressed twice; unpack it once with `gunzip`",
}
_BY_TEXT = {
    rb"version https://git-lfs": "is a Git LFS pointer; fetch the file with `git lfs pull`",
    # Its first field is a packet, and no text has these control characters.
    rb"\n.{0,64}[\x00-\x08]": _PERFETTO,
    rb"[^\0]{0,1024}\0": NOT_A_TRACE,
    rb"\s*\Z": "is empty; stop the profiler and let it finish writing, then give the file again",
}


def reader_for(source: Source) -> Reader:
    if source.head.startswith(_SQLITE):
        return read_nsight_systems
    start = source.stream.peek()
    if _JSON.match(start) and not _NSIGHT_COMPUTE.search(start):
        return read_pytorch
    if reason := _refusal(source, start):
        raise NoTraceError(source.path, reason)
    return read_nsight_compute


def _refusal(source: Source, start: bytes) -> str | None:
    if source.truncated and not start.strip():
        return TRUNCATED_AT_START
    reasons = [
        *(_BY_SUFFIX[suffix] for suffix in source.path.suffixes if start and suffix in _BY_SUFFIX),
        *(reason for magic, reason in _BY_MAGIC.items() if re.match(magic, source.head, re.DOTALL)),
        *(reason for text, reason in _BY_TEXT.items() if re.match(text, start, re.DOTALL)),
    ]
    return reasons[0] if reasons else None
