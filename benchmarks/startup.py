"""`slow-weight-load` on real llama.cpp under a throttled drive, and the speed of reading a log.

It needs root, cgroup v1's blkio controller, and a temporary directory on a whole block device.
"""

import os
import shutil
import tempfile
import time
from pathlib import Path

from stallscope import Load, diagnose
from stallscope.engines.logs.reading import read_log
from stallscope.lab.downloads import fetch_gguf, fetch_llama_server
from stallscope.lab.servers import free_port

LOAD = Load(concurrency=1, requests=1, warmup=0, input_tokens=4, output_tokens=4)
REPORT = (
    "(APIServer pid=1) INFO 01-05 10:00:00 [loggers.py:1] Engine 000: Avg prompt throughput: 9.0 "
    "tokens/s, Avg generation throughput: 9.0 tokens/s, Running: 1 reqs, Waiting: 0 reqs, GPU KV "
    'cache usage: 1.0%\n(APIServer pid=1) INFO:     127.0.0.1:1 - "POST /v1/completions" 200 OK\n'
)


def start(model, cgroup, mb_per_s):
    """Without a limit, the model stays in the page cache."""
    if mb_per_s:
        with model.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    device, port = model.stat().st_dev, free_port()
    limit = f"{os.major(device)}:{os.minor(device)} {mb_per_s * 10**6}"
    (cgroup / "blkio.throttle.read_bps_device").write_text(limit)
    command = ["sh", "-c", f'echo $$ > {cgroup}/cgroup.procs; exec "$@"', "sh"]
    command += [fetch_llama_server(), "-m", model, "--port", port, "-t", 1, "-c", 2048, "--offline"]
    out, launch = model.with_name(str(port)), list(map(str, command))
    return diagnose(f"127.0.0.1:{port}", LOAD, launch=launch, out=out, html=False).startup


def throttled_starts(scratch):
    model = Path(shutil.copy(fetch_gguf(), scratch))
    own = next(line for line in Path("/proc/self/cgroup").read_text().split() if ":blkio:" in line)
    cgroup = Path(f"/sys/fs/cgroup/blkio{own.split(':', 2)[2]}", f"stallscope-{os.getpid()}")
    cgroup.mkdir()
    try:
        for mb_per_s in (0, 40, 0, 20, 0, 10, 0):
            startup = start(model, cgroup, mb_per_s)
            found = [f"{f.evidence} Predicted: {f.predicted_s:.2f} s" for f in startup.findings]
            print(f"{mb_per_s or 'cached':>6} {startup.total_s:6.2f} s", *found, flush=True)
    finally:
        cgroup.rmdir()


def reading(scratch):
    for megabytes in (10, 100):
        log = Path(scratch, "log")
        log.write_text(REPORT * (megabytes * 10**6 // len(REPORT)))
        began = time.process_time()
        read_log(log)
        print(f"A log of {megabytes} MB: {time.process_time() - began:.1f} s of CPU")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as directory:
        throttled_starts(directory)
        reading(directory)
