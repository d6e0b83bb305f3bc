"""The CPU time and peak memory of `stallscope trace`, beside `json.load` and another analyser.

    python benchmarks/traces/speed.py TRACE... [--megabytes N] [--hta PYTHON] [--rounds N]

Each trace is repeated to that size. `--hta` is a Python that has HolisticTraceAnalysis, which loads
the trace and gives its breakdowns of time, idleness and kernels, but no critical path. Each figure
is the least of the rounds, for the whole process.
"""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

from enlarge import enlarge

LOAD = "import json, sys; json.load(open(sys.argv[1]))"
HTA = """
import sys
from hta.trace_analysis import TraceAnalysis
analysis = TraceAnalysis(trace_dir=sys.argv[1], include_last_profiler_step=True)
analysis.get_temporal_breakdown(visualize=False)
analysis.get_idle_time_breakdown(visualize=False)
analysis.get_gpu_kernel_breakdown(visualize=False)
"""


def cost(*command):
    """None if it fails."""
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    _, status, usage = os.wait4(process.pid, 0)
    return None if status else (usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e6)


def compare(trace, options, scratch):
    (folder := scratch / "trace").mkdir()
    enlarge(trace, file := folder / "trace.json", options.megabytes * 10**6)
    commands = {"stallscope": ["-m", "stallscope", "trace", file, "--out", scratch / "run"]}
    commands = {name: [sys.executable, *words] for name, words in commands.items()}
    if not options.alone:
        commands["json.load"] = [sys.executable, "-c", LOAD, file]
    if options.hta:
        commands["HTA"] = [options.hta, "-c", HTA, folder]
    costs = {name: [] for name in commands}
    for _ in range(options.rounds):
        shutil.rmtree(scratch / "run", ignore_errors=True)
        for name, command in commands.items():
            costs[name].append(cost(*command))
    ours_s = min(costs["stallscope"])[0]
    for name, rounds in costs.items():
        cpu_s, peak_mb = (0, 0) if None in rounds else min(rounds)
        figures = f"{cpu_s:.1f} | {cpu_s / ours_s:.1f} | {peak_mb:.0f}" if cpu_s else "failed | |"
        print(f"| {trace.name} | {name} | {figures} |", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("traces", type=Path, nargs="+")
    parser.add_argument("--megabytes", type=int, default=200)
    parser.add_argument("--hta")
    parser.add_argument("--alone", action="store_true", help="json.load needs 5 times the size")
    parser.add_argument("--rounds", type=int, default=2)
    options = parser.parse_args()
    print("| Trace | Program | CPU, s | Ratio | Peak MB |\n|---|---|---|---|---|")
    for trace in options.traces:
        with tempfile.TemporaryDirectory() as scratch:
            compare(trace, options, Path(scratch))


if __name__ == "__main__":
    main()
