"""Faults behind a real nginx, on a Ray cluster of three hosts made of namespaces. Needs root.

    python benchmarks/cluster/verdicts.py OUT_DIR

Each case's predicted speedup is set beside the one measured against the healthy run of its load.
"""

import json
import subprocess
import sys
from contextlib import ExitStack
from pathlib import Path

from namespace_hosts import lab_hosts, ray_cluster
from replica_servers import ENGINE_PORT, llama_replica, router

from stallscope.lab.cgroups import quota
from stallscope.lab.downloads import fetch_gguf, fetch_llama_server

AHEAD_S = (0, 100_000, 3_000_000)
LENGTHS = ("--input-tokens", "8-48", "--output-tokens", "12-24", "--duration", "15")
LOADS = {
    "streams": ("--concurrency", "6"),
    "rate": ("--rate", "0.8", "--seed", "1", "--cache", "cold"),
}
# The router's port, the load, the fault, and the healthy case to compare with.
CASES = {
    "healthy": (80, "streams", None, None),
    "healthy-least-conn": (81, "streams", None, None),
    "healthy-rate": (80, "rate", None, None),
    "quota": (80, "streams", "quota", "healthy"),
    "quota-least-conn": (81, "streams", "quota", "healthy-least-conn"),
    "quota-rate": (80, "rate", "quota", "healthy-rate"),
    "weights": (82, "streams", None, "healthy"),
    "ip-hash": (83, "streams", None, "healthy"),
    "slower-format": (80, "streams", "model", "healthy"),
}


def in_another_format(out):
    model = out / "other.gguf"
    quantize = fetch_llama_server().with_name("llama-quantize")
    command = [quantize, "--allow-requantize", fetch_gguf(), model, "Q4_1"]
    subprocess.run(command, check=True, capture_output=True)
    return model


def main(out):
    out.mkdir(parents=True)
    with ExitStack() as stack:
        head, first, second = hosts = stack.enter_context(lab_hosts(AHEAD_S))
        ray = stack.enter_context(ray_cluster(hosts))
        stack.enter_context(llama_replica(first, cpus={0}))
        one, two = (f"server {host.address}:{ENGINE_PORT}" for host in (first, second))
        upstreams = (
            [one, two],
            ["least_conn", one, two],
            [f"{one} weight=7", two],
            ["ip_hash", one, two],
        )
        means_ms = {}
        for name, (port, load, fault, healthy) in CASES.items():
            flags = ("--model", str(in_another_format(out))) if fault == "model" else ()
            with (
                llama_replica(second, *flags, cpus={1}) as pid,
                quota(pid, 0.3) as switch,
                router(head, port, upstreams[port - 80]) as url,
            ):
                switch(fault == "quota")
                words = ("diagnose", url, "--ray", ray, *LOADS[load], *LENGTHS, "--out", out / name)
                command = head.command(sys.executable, "-m", "stallscope", *words, "--json")
                result = json.loads(subprocess.run(command, check=True, capture_output=True).stdout)
            (out / "other.gguf").unlink(missing_ok=True)
            means_ms[name] = result["stages"][0]["e2e_ms"]["mean"]
            report(name, result, healthy and means_ms[name] / means_ms[healthy])


def report(name, result, measured):
    errors_ms = [host["clock_error_ms"] for host in result["hosts"]]
    off_ms = [
        abs(h["clock_offset_ms"] - 1000 * s) for h, s in zip(result["hosts"], AHEAD_S, strict=True)
    ]
    print(f"{name}: clocks within {max(errors_ms):.2f} ms, and off by {max(off_ms):.2f} ms")
    for finding in result["findings"]:
        low, high = (finding[f"predicted_speedup_{end}"] for end in ("low", "high"))
        predicted = f"{finding['predicted_speedup']:.2f}x ({low:.2f} to {high:.2f})"
        print(f"    {finding['cause']} on {finding['replica']}: predicted {predicted}")
    if measured:
        print(f"    measured {measured:.2f}x", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]).absolute())
