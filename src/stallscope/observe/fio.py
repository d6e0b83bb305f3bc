"""Random direct reads of an open file, by fio."""

import subprocess

import msgspec

from stallscope.run.storage import READ_BYTES, RandomReads, ReadLatency

_GRACE_S = 60
_READ_ONLY_FLAGS = (
    *("--readonly", "--allow_file_create=0", "--fallocate=none", "--direct=1"),
    # Left to itself, fio drops the file from the page cache before it starts.
    *("--invalidate=0", "--fadvise_hint=0"),
)


class FioError(Exception):
    """Why fio gave no figures."""


class _Times(msgspec.Struct):
    mean: float
    max: float
    percentile: dict[float, float] = {}


class _Reads(msgspec.Struct):
    total_ios: int
    iops: float
    slat_ns: _Times
    clat_ns: _Times
    lat_ns: _Times


class _Job(msgspec.Struct):
    error: int
    read: _Reads


class _Report(msgspec.Struct):
    jobs: tuple[_Job]


def read_randomly(
    fio: str, descriptor: int, extent: range, depth: int, seconds: float
) -> RandomReads:
    command = [
        *(fio, "--output-format=json", "--name=stallscope", *_READ_ONLY_FLAGS),
        # In a name, fio gives a meaning to ":", "$", "\" and "-".
        f"--filename=/proc/self/fd/{descriptor}",
        *(f"--offset={extent.start}", f"--size={len(extent)}", f"--bs={READ_BYTES}"),
        *("--rw=randread", "--norandommap", "--randrepeat=0", "--thread", "--disk_util=0"),
        *(f"--ioengine={'psync' if depth == 1 else 'libaio'}", f"--iodepth={depth}"),
        # Else a read that is done still counts as in flight until fio needs its place.
        *("--iodepth_batch_complete_min=1", f"--iodepth_batch_complete_max={depth}"),
        *("--time_based", f"--runtime={round(seconds * 1000)}ms"),
        *("--lat_percentiles=1", "--percentile_list=50:99:99.9"),
    ]
    try:
        done = subprocess.run(
            command,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            pass_fds=[descriptor],
            timeout=seconds + _GRACE_S,
        )
    except OSError as error:
        raise FioError(f"fio cannot be run ({error.strerror})") from error
    except subprocess.TimeoutExpired as error:
        raise FioError(f"fio had not ended {_GRACE_S} s after its time") from error
    if done.returncode:
        message = (done.stderr or done.stdout).decode(errors="replace").strip().partition("\n")[0]
        raise FioError(f"fio failed ({message[:200] or f'status {done.returncode}'})")
    return parse_report(done.stdout, depth)


def parse_report(output: bytes, depth: int) -> RandomReads:
    try:
        # Notes may come before the document.
        (job,) = msgspec.json.decode(output[max(output.find(b"{"), 0) :], type=_Report).jobs
        read, total = job.read, job.read.lat_ns
        times_ns = (total.mean, *(total.percentile[rank] for rank in (50, 99, 99.9)), total.max)
    except (ValueError, KeyError, RecursionError, msgspec.DecodeError) as error:
        raise FioError("fio's report cannot be read") from error
    if job.error or not read.total_ios or read.iops <= 0:
        raise FioError("fio completed no reads, or met an error")
    return RandomReads(
        depth=depth,
        # Little's law. fio's own table of depths is in powers of two, and taken when it is fullest.
        depth_reached=min(read.iops * read.clat_ns.mean / 1e9, depth),
        reads=read.total_ios,
        iops=read.iops,
        bytes_per_s=read.iops * READ_BYTES,
        latency_ms=ReadLatency(*(min(time_ns, total.max) / 1e6 for time_ns in times_ns)),
        submit_share=min(read.iops * read.slat_ns.mean / 1e9, 1),
    )
