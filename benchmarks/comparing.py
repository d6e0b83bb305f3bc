"""How often `compare` and `experiment` are right.

python benchmarks/comparing.py OUT_DIR [same] [planted] [drift] [interaction]
"""

import sys
from collections import Counter
from pathlib import Path
from statistics import median

import tomli_w

from stallscope import Load, bench, compare, experiment
from stallscope.lab.downloads import fetch_gguf, fetch_llama_server
from stallscope.lab.servers import free_port, serve

PACED = [sys.executable, str(Path(__file__).parent / "clients" / "paced_server.py")]
PACED_LOADS = (
    Load(requests=10, output_tokens=16),
    Load(concurrency=4, duration=3, output_tokens="8-32"),
    Load(rate=8, duration=3, output_tokens=16),
)
LLAMA_LOADS = (
    Load(requests=6, input_tokens=8, output_tokens=16, endpoint="completions"),
    Load(concurrency=2, requests=12, input_tokens=4, output_tokens="6-12", endpoint="completions"),
)


def pair(out, load, a, b):
    """One run of each, the one after the other."""
    for name, server in (("a", a), ("b", b)):
        bench(server.url, load, out=out / name, html=False)
    return compare(out / "a", out / "b")


def tally(title, results):
    ratios = [result.metrics["e2e_ms"] for result in results]
    print(
        f"{title}: {dict(Counter(str(result.verdict) for result in results))}; ratios "
        f"{min(r.ratio for r in ratios):.4f} to {max(r.ratio for r in ratios):.4f}; median "
        f"interval ±{median((r.high / r.low) ** 0.5 - 1 for r in ratios):.1%}",
        flush=True,
    )


def same(out):
    """A server for every ten, by turns on one thread and on two."""
    results = []
    for batch in range(10):
        command = [str(fetch_llama_server()), "-m", str(fetch_gguf()), "--offline", "--metrics"]
        with serve([*command, "-np", "2", "-c", "1024", "-t", str(1 + batch % 2)]) as server:
            for number in range(10 * batch, 10 * batch + 10):
                results.append(pair(out / str(number), LLAMA_LOADS[number % 2], server, server))
    tally("llama.cpp with itself", results)


def planted(out):
    with serve(PACED) as a, serve([*PACED, "--host-ms", "15.75"]) as b:
        results = [pair(out / str(n), PACED_LOADS[n % 3], a, b) for n in range(10)]
    tally("5% slower", results)


def drift(out):
    results = []
    for number in range(10):
        with serve([*PACED, "--drift", str(0.005 + 0.002 * number)]) as server:
            results.append(pair(out / str(number), PACED_LOADS[number % 3], server, server))
    tally("A drift of 0.5 to 2.3% a second", results)


def interaction(out):
    port = free_port()
    flags = f"--host 127.0.0.1 --port {port} --host-ms 15 --device-ms 14.5"
    plan = {
        "hypothesis": "Host and device each hide the other",
        "predicted_speedup": 1.5,
        "repeats": 2,
        "server": {"url": f"127.0.0.1:{port}", "command": [*PACED, *flags.split()]},
        "workloads": {"short": {"requests": 6, "output_tokens": 16}},
        "factors": {"host": {"flags": "--host-ms 10"}, "device": {"flags": "--device-ms 10"}},
    }
    out.mkdir(parents=True)
    (out / "plan.toml").write_text(tomli_w.dumps(plan))
    print(experiment(out / "plan.toml", out=out / "runs").summary)


if __name__ == "__main__":
    for part in (same, planted, drift, interaction):
        if part.__name__ in (sys.argv[2:] or [part.__name__]):
            part(Path(sys.argv[1], part.__name__))
