"""Replicas behind nginx, named with --metrics: what `diagnose` and a `watch` beside it find.

    python benchmarks/cluster/named.py record OUT GROUP [ENGINE_EXECUTABLE]
    python benchmarks/cluster/named.py score OUT

The groups are healthy and faulty on llama.cpp, vllm and sglang. Each case is scored again from the
replicas' metrics alone, as if they ran on other hosts. It needs two CPUs, and root for the quotas.
"""

import json
import signal
import subprocess
import sys
from contextlib import ExitStack, contextmanager, nullcontext
from dataclasses import replace
from pathlib import Path

from msgspec import structs

from stallscope import Load, diagnose
from stallscope.diagnosis.load.analysis import Analysis
from stallscope.diagnosis.watch.analysis import judge_watch
from stallscope.diagnosis.watch.segment import enter_segment
from stallscope.diagnosis.watch.totals import WatchTotals
from stallscope.lab import faults, servers
from stallscope.lab.downloads import fetch_gguf, fetch_llama_server
from stallscope.lab.proxies import balancer
from stallscope.lab.timing import Timing, switched
from stallscope.run.reader import read_run
from stallscope.run.stored import read_manifest
from stallscope.run.tables import Metric
from stallscope.run.watch import WatchManifest, segment_name, stored_segments

SLOW, UNEVEN, MOVED, MODEL = "slow-replica", "uneven-routing", "lost-affinity", "different-model"
LEAST, RANDOM = "least_conn;", "random;"


def metrics_only(run):
    def bare(own):
        tables = {k: t if k is Metric else t.slice(0, 0) for k, t in own.tables.items()}
        server = structs.replace(own.manifest.server, options=None)
        manifest = structs.replace(own.manifest, model=None, server=server)
        return replace(own, manifest=manifest, tables=tables)

    engines = tuple(replace(one, run=bare(one.run)) for one in run.engines)
    manifest = structs.replace(run.manifest, hosts=(), parts=tuple(one.part for one in engines))
    return replace(run, manifest=manifest, engines=engines, clocks=())


def watched(path, change):
    manifest, totals = read_manifest(path, WatchManifest), WatchTotals()
    for number in stored_segments(path):
        enter_segment(totals, change(read_run(path / segment_name(number))), manifest.started_ns)
    return judge_watch(manifest, totals, "", {})


def record(out, replicas, right=(), at=None, fault=None, url=None, stated=(), **load):
    """Any of the causes in `right` will do, on the replica in the place `at`."""
    routing = {name: load.pop(name) for name in ("policy", "weights") if name in load}
    load = Load(**{"input_tokens": "12-40", "output_tokens": "14-34", "duration": 15, **load})
    urls = [f"{one.url} weight={w}" for one, w in zip(replicas, stated or [1] * 9, strict=False)]
    with ExitStack() as stack:
        url = url or stack.enter_context(balancer(*replicas, **routing))
        command = [sys.executable, "-m", "stallscope", "watch", url, "--out", out / "watch"]
        command += ["--no-html", *(f"--metrics={one}" for one in urls)]
        quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.PIPE}
        watch = stack.enter_context(subprocess.Popen(command, **quiet))
        stack.callback(watch.send_signal, signal.SIGINT)
        watch.stderr.readline()
        stack.enter_context(fault or nullcontext())
        diagnose(url, load, metrics=urls, out=out / "run", html=False)
    name = None if at is None else replicas[at].url.removeprefix("http://")
    (out / "truth.json").write_text(json.dumps({"right": right, "replica": name}))


def llama(cpu, *flags, **named):
    command = servers.llama_command("--cache-ram", "512", *flags, **named)
    return servers.serve(command, cpus=() if cpu is None else {cpu})


@contextmanager
def paused(server):
    with switched(faults.stopper([server.pid]), Timing(on_s=0.35, off_s=0.4, repeats=True)):
        yield


def healthy(out):
    # At a constant rate, round robin gives every long request to the same replica.
    (lengths := out / "lengths.csv").write_text(
        "input_tokens,output_tokens\n" + "90,40\n8,12\n" * 7
    )
    with llama(0) as a, llama(1) as b:
        record(out / "healthy-least-conn", [a, b], concurrency=5, policy=LEAST)
        record(out / "healthy-random", [a, b], concurrency=3, policy=RANDOM)
        record(out / "healthy-rate", [a, b], rate=1.2)
        record(out / "healthy-six-streams", [a, b], concurrency=6)
        record(out / "healthy-light-weights", [a, b], concurrency=1, weights=(3, 1))
        given = {"dataset": lengths, "output_tokens": None, "input_tokens": 32}
        record(out / "healthy-longer", [a, b], rate=1, arrival="constant", **given)
        small = {"concurrency": 4, "weights": (2, 1), "right": ["cpu-quota", ""], "at": 1}
        record(out / "meant-weights", [a, b], fault=faults.cpu_quota(b, 0.45), **small)
        stated = {"fault": faults.cpu_quota(b, 0.45), "stated": (2, 1)}
        record(out / "meant-stated-weights", [a, b], **stated, **small)
    with llama(None) as a, llama(None) as b, llama(None) as c:
        record(out / "healthy-three", [a, b, c], concurrency=2)
        quota = faults.cpu_quota(a, 0.35)
        record(out / "quota-of-three", [a, b, c], ["cpu-quota", SLOW], 0, quota, concurrency=2)
        record(out / "turns-of-three", [a, b, c], [MOVED], concurrency=2, turns=4, input_tokens=50)


def faulty(out):
    with llama(0) as a:
        with llama(1) as b:
            two, quota = [a, b], faults.cpu_quota(a, 0.55)
            record(
                out / "quota-least-conn",
                two,
                ["cpu-quota", SLOW],
                0,
                quota,
                concurrency=4,
                policy=LEAST,
            )
            record(out / "paused-rate", two, ["process-paused", SLOW], 1, paused(b), rate=0.9)
            busy = faults.busy_loops(1)
            record(out / "neighbour", two, ["cpu-contention", SLOW], 1, busy, concurrency=3)
            record(
                out / "weights-1-3", two, [UNEVEN], 1, concurrency=6, weights=(1, 3), duration=20
            )
            record(out / "weights-9-1-rate", two, [UNEVEN], 0, rate=1.2, weights=(9, 1))
            record(out / "ip-hash", [b, a], [UNEVEN], concurrency=3, policy="ip_hash;")
            turns = {"turns": 3, "input_tokens": 120, "output_tokens": 16, "concurrency": 4}
            record(out / "turns-random", two, [MOVED], policy=RANDOM, **turns)
        with llama(1, slots=1) as b:
            record(out / "one-slot", [a, b], ["queueing", SLOW], 1, concurrency=5)
        with llama(1, "--alias", "other") as b:
            record(out / "other-name", [a, b], [MODEL], 1, concurrency=2, duration=6)
        other = out / "smollm2-q4_0.gguf"
        quantize = fetch_llama_server().with_name("llama-quantize")
        command = [quantize, "--allow-requantize", fetch_gguf(), other, "Q4_0"]
        subprocess.run(command, check=True, capture_output=True)
        with llama(1, model=other) as b:
            record(out / "other-weights", [a, b], [MODEL], 1, concurrency=3, duration=8)
        other.unlink()


@contextmanager
def started(commands):
    with ExitStack() as stack:
        starts = [
            stack.enter_context(servers.starting(c, cpus={n})) for n, c in enumerate(commands)
        ]
        yield [when_ready() for when_ready in starts]


def on_engine(out, name, two):
    record(out / f"healthy-{name}", two, concurrency=5, policy=LEAST, duration=18)
    turns = {"turns": 3, "input_tokens": 200, "output_tokens": 12, "duration": None, "requests": 21}
    record(out / f"turns-{name}", two, [MOVED], rate=0.35, **turns)
    quota = faults.cpu_quota(two[1], 0.5)
    record(out / f"quota-{name}", two, ["cpu-quota", SLOW], 1, quota, concurrency=4, duration=18)


def vllm(out, executable):
    with started([servers.vllm_cpu_command(Path(executable))] * 2) as two:
        on_engine(out, "vllm", two)
        record(out / "healthy-vllm-rate", two, rate=0.9, duration=18)
        record(out / "weights-vllm", two, [UNEVEN], 0, concurrency=7, weights=(5, 1), duration=18)


def sglang(out, executable):
    for folder in (folders := [out / "first", out / "second"]):
        folder.mkdir()
    with started([servers.sglang_cpu_command(Path(executable), one) for one in folders]) as two:
        on_engine(out, "sglang", two)


def grade(result, right, replica):
    found = [(one.cause, one.replica) for one in result.findings]
    named = [one for one in found if one[0] in right and replica in (None, one[1])]
    word = "right" if named or not any(right) or "" in right else "MISSED"
    others = [cause for cause, where in found if (cause, where) not in named]
    return " +".join([word if found or any(right) else "quiet", *others])


def score(out):
    print("case | diagnose | from metrics | watch | from metrics")
    for file in sorted(out.glob("*/truth.json")):
        run, watch = read_run(file.parent / "run"), file.parent / "watch"
        results = [Analysis(one, "").diagnose() for one in (run, metrics_only(run))]
        results += [watched(watch, change) for change in (lambda same: same, metrics_only)]
        truth = json.loads(file.read_text())
        print(file.parent.name, *(grade(one, **truth) for one in results), sep=" | ")


if __name__ == "__main__":
    (folder := Path(sys.argv[2])).mkdir(parents=True, exist_ok=True)
    groups = {one.__name__: one for one in (healthy, faulty, vllm, sglang)}
    score(folder) if sys.argv[1] == "score" else groups[sys.argv[3]](folder, *sys.argv[4:])
