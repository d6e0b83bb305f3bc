"""Watches a real llama.cpp, and vLLM with the probe, while other processes send its traffic.

    python benchmarks/watching.py causes OUT_DIR [CASE...]
    python benchmarks/watching.py cost OUT_DIR [--duration S] [--segment S] [--max-disk-mb N]

`causes` injects faults, and compares each predicted gain with the mean latency of the client with
the fault and without it. `cost` samples the watch's memory, disk and CPU time, with a few stalls;
short segments put days' worth of them into minutes.
"""

import argparse
import json
import multiprocessing
import os
import signal
import subprocess
import sys
import time
from contextlib import ExitStack, contextmanager, nullcontext
from pathlib import Path

import psutil

from stallscope import Load, analyse, bench
from stallscope.engines.address import parse_address
from stallscope.lab.downloads import fetch_gguf, fetch_llama_server
from stallscope.lab.faults import busy_loops, cpu_quota, other_client, stopper
from stallscope.lab.processes import child, spare_cpu
from stallscope.lab.servers import LabServer, free_port, llama_server, vllm_cpu_server
from stallscope.lab.timing import Timing, switched
from stallscope.workflows.watch.api import record_watch
from stallscope.workflows.watch.recorder import Limits
from stallscope.workflows.watch.target import TargetFinder

WATCH_S = 12
TRAFFIC = {"endpoint": "completions", "input_tokens": 8, "output_tokens": 24, "warmup": 0}
JOB = [sys.executable, "-S", "-c", "while True: pass"]


def paused(server):
    return switched(stopper([server.pid]), Timing(2, 1.5, repeats=True))


# The slots, the load, and the fault.
SERVER_CASES = {
    "healthy": (4, {"concurrency": 2}, None),
    "light": (4, {"rate": 0.4}, None),
    "idle": (4, None, None),
    "idle-paused": (4, None, paused),
    "idle-quota": (4, {"concurrency": 1}, lambda server: cpu_quota(server, 1.5)),
    "quota": (4, {"concurrency": 2}, lambda server: cpu_quota(server, 0.3)),
    "quota-makes-queue": (1, {"rate": 0.7, "arrival": "constant"}, lambda s: cpu_quota(s, 0.3)),
    "neighbour": (4, {"concurrency": 2}, lambda server: busy_loops(spare_cpu())),
    "paused": (4, {"concurrency": 2}, paused),
    "one-slot": (1, {"concurrency": 4}, None),
}
JOB_CASES = {
    "job": None,
    "job-quota": lambda job: cpu_quota(job, 0.3),
    "job-paused": paused,
}


@contextmanager
def watching(out, *target, duration_s=WATCH_S):
    """Without a duration, until the block ends."""
    command = [sys.executable, "-m", "stallscope", "watch", *map(str, target), "--out", str(out)]
    command += [f"--duration={duration_s}"] * bool(duration_s)
    with subprocess.Popen(command, stdout=subprocess.DEVNULL) as p:
        while p.poll() is None and not (out / "segments/000001").exists():
            time.sleep(0.05)
        try:
            yield
        finally:
            if not duration_s:
                p.terminate()


def latency_ms(server, load, out):
    load = Load(**TRAFFIC, **load, duration=WATCH_S - 1)
    return bench(server.url, load, out=out, html=False).stages[0].e2e_ms.mean


def server_case(out, slots, load, fault):
    """Returns the measured gain."""
    with llama_server(slots=slots) as server:
        with fault(server) if fault else nullcontext(), watching(out / "run", server.url):
            slow_ms = load and latency_ms(server, load, out / "client")
        if load and fault:
            return slow_ms / latency_ms(server, load, out / "control")
    if load and slots < load.get("concurrency", 1):
        with llama_server() as server:
            return slow_ms / latency_ms(server, load, out / "control")
    return None


def job_case(out, fault):
    with child(JOB, cpus={spare_cpu()}) as process:
        job = LabServer("", process.pid, None)
        with fault(job) if fault else nullcontext(), watching(out / "run", "--pid", job.pid):
            pass


def restart_case(out):
    port = free_port()
    command = [fetch_llama_server(), "--model", fetch_gguf(), "--port", port, "--metrics"]
    command = [*map(str, command), "--threads", "1", "--ctx-size", "2048", "--offline"]
    url, tokens = f"http://127.0.0.1:{port}", 0
    with ExitStack() as watch:
        for life in range(2):
            with child(command, cpus={spare_cpu()}):
                time.sleep(5)
                if not life:
                    watch.enter_context(watching(out / "run", url, duration_s=20))
                load = Load(**TRAFFIC, requests=4)
                tokens += bench(url, load, out=out / f"{life}", html=False).stages[0].output_tokens
                time.sleep(1)
                if life:
                    watch.close()
    result = analyse(out / "run", html=False)
    print(f"  counted {result.stages[0].output_tokens} of {tokens} tokens; {result.coverage}")


def tenant_case(out):
    """vLLM has quiet periods, a tenant's long prompts and then a busy loop. The measured gain is
    the other client's mean latency over that in the quiet periods."""
    vllm = Path(__file__).parents[1] / ".venv-vllm/bin/vllm"
    with vllm_cpu_server(vllm, slots=8, probed=True) as server:
        bench(server.url, Load(**TRAFFIC, requests=4, concurrency=2), out=out / "warm", html=False)
        periods = [
            (15, None),
            (75, lambda: other_client(server, input_tokens=700, output_tokens=4, pause_s=1)),
            (10, None),
            (45, lambda: busy_loops(spare_cpu())),
            (10, None),
        ]
        every = []
        with watching(out / "run", server.url, duration_s=sum(s + 5 for s, _ in periods)):
            for number, (seconds, fault) in enumerate(periods):
                with fault() if fault else nullcontext():
                    own = Load(**TRAFFIC, concurrency=3, duration=seconds)
                    stage = bench(server.url, own, out=out / f"{number}", html=False).stages[0]
                every.append((stage.requests.ok, stage.e2e_ms.mean, fault))
    print("  mean latency in each period:", [round(mean_ms) for _, mean_ms, _ in every], "ms")
    means_ms = [
        sum(count * ms for count, ms, _ in some) / sum(count for count, _, _ in some)
        for some in (every, [period for period in every if not period[2]])
    ]
    return means_ms[0] / means_ms[1]


def causes(out, cases):
    for name in cases or (*SERVER_CASES, *JOB_CASES, "restart", "tenant"):
        if name in SERVER_CASES:
            measured = server_case(out / name, *SERVER_CASES[name])
        elif name in JOB_CASES:
            measured = job_case(out / name, JOB_CASES[name])
        elif name == "tenant":
            measured = tenant_case(out / name)
        else:
            measured = restart_case(out / name)
        result = analyse(out / name / "run", html=False)
        found = [
            f"{f.cause} {f.lost_share:.0%}, {f.predicted_speedup:.2f}x "
            f"({f.predicted_speedup_low:.2f} to {f.predicted_speedup_high:.2f})"
            for f in result.findings
        ]
        print(
            json.dumps(
                {"case": name, "found": found, "joint": result.joint_speedup, "measured": measured}
            ),
            flush=True,
        )


def record(out, url, limits):
    record_watch(out, TargetFinder(parse_address(url), None, None), limits)


def cost(out, limits):
    traffic = {"input_tokens": 8, "output_tokens": 24, "pause_s": 1.5}
    with llama_server() as server, other_client(server, **traffic):
        spawning = multiprocessing.get_context("spawn")
        recorder = spawning.Process(target=record, args=(out, server.url, limits))
        recorder.start()
        process, began_s, most_bytes = psutil.Process(recorder.pid), time.monotonic(), 0
        print("seconds  RSS MB  most disk MB  CPU s  files  threads")
        for tenth in range(1, 10):
            while time.monotonic() < began_s + limits.duration_s * tenth / 10:
                du = subprocess.run(["du", "-sB1", out], capture_output=True, text=True).stdout
                most_bytes = max(most_bytes, int(du.split()[0]) if du else 0)
                time.sleep(1)
            print(
                f"{time.monotonic() - began_s:7.0f} {process.memory_info().rss / 1e6:7.1f} "
                f"{most_bytes / 1e6:13.2f} {sum(process.cpu_times()[:2]):6.2f} "
                f"{process.num_fds():6} {process.num_threads():8}",
                flush=True,
            )
            if tenth in (2, 5):
                os.kill(server.pid, signal.SIGSTOP)
                time.sleep(5)
                os.kill(server.pid, signal.SIGCONT)
        recorder.join()
    result = analyse(out, html=False)
    print(result.coverage)
    for incident in result.incidents:
        print(
            f"{incident.start_s:.0f} s, {incident.duration_s:.1f} s",
            incident.cause,
            incident.detail,
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("what", choices=["causes", "cost"])
    parser.add_argument("out", type=Path)
    parser.add_argument("cases", nargs="*")
    parser.add_argument("--duration", type=float, default=600)
    parser.add_argument("--segment", type=float, default=60)
    parser.add_argument("--max-disk-mb", type=float, default=500)
    given = parser.parse_args()
    if given.what == "causes":
        causes(given.out, given.cases)
    else:
        cost(given.out, Limits(given.duration, int(given.max_disk_mb * 1e6), given.segment))
