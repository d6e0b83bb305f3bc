"""What the probe, `--deep` and a kernel window cost in TPOT, on vLLM on a GPU.

    python benchmarks/overhead.py OUT_DIR --models DIR [--seconds S]

One stream runs throughout while the observer is switched on and off. Each block with it is
compared with the mean of the blocks before and after; the interval is the 95% one of the mean.
"""

import argparse
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import numpy as np
from gpu_cases import ONE, engine_pid, start_servers

from stallscope import Load, bench, diagnose
from stallscope.observe.deep.calls import CudaCalls
from stallscope.observe.deep.switches import Switches
from stallscope.observe.probes import find_spools
from stallscope.run.clock import now_ns
from stallscope.run.probe_tables import KernelWindow, Pause, Step
from stallscope.run.reader import read_run
from stallscope.run.spool import Order
from stallscope.run.tables import Chunk


def probe_blocks(server):
    """Off means that every hook is removed. A block ends with the flush that writes its rows."""
    engine, frontend = find_spools([engine_pid(server)]) + find_spools([server.pid])

    def switch(on):
        for spool in (frontend, engine):
            spool.order(Order(recording=on))
        while not engine.answered():
            time.sleep(0.002)
        return now_ns()

    try:
        on, start_ns = False, switch(False)
        while True:
            time.sleep(0.3)
            end_ns = switch(not on)
            yield start_ns, end_ns
            on, start_ns = not on, end_ns
    finally:
        switch(True)


def deep_blocks(server):
    def block():
        start_ns = now_ns()
        time.sleep(0.5)
        return start_ns, now_ns()

    while True:
        yield block()
        with ExitStack() as stack:
            for watcher in (CudaCalls([engine_pid(server)]), Switches([engine_pid(server)])):
                watcher.start(lambda row: None)
                stack.callback(watcher.stop)
                assert not watcher.missing, watcher.missing
            timed = block()
        yield timed


def interleaved(server, blocks, seconds, out):
    """`blocks` start with the observer off, and alternate."""
    trial = bench(
        server.url, replace(ONE, duration=None, requests=1), out=out / "trial", html=False
    )
    tokens = round(seconds * 1000 / trial.stages[0].tpot_ms.mean)
    load = Load(input_tokens=128, output_tokens=tokens, requests=1)
    with ThreadPoolExecutor(1) as pool:
        running, spans = pool.submit(bench, server.url, load, out=out / "run", html=False), []
        while not running.done():
            spans.append(next(blocks))
        blocks.close()
    run = read_run(Path(running.result().run))
    times_ns, so_far = run.column(Chunk, "time_ns"), np.cumsum(run.column(Chunk, "tokens"))
    first, last = np.searchsorted(times_ns, np.array(spans).T).clip(max=len(times_ns) - 1)
    tpot_ms = (times_ns[last] - times_ns[first]) / np.maximum(so_far[last] - so_far[first], 1) / 1e6
    whole = (first > 0) & (last < len(times_ns) - 1)
    on = [i for i in range(1, len(spans) - 1, 2) if whole[i - 1 : i + 2].all()]
    costs = [2 * tpot_ms[i] / (tpot_ms[i - 1] + tpot_ms[i + 1]) - 1 for i in on]
    mean, reach = statistics.mean(costs), 2 * statistics.stdev(costs) / len(costs) ** 0.5
    return (
        f"TPOT {statistics.mean(tpot_ms[i - 1] for i in on):.2f} ms, {mean:+.2%} "
        f"({mean - reach:+.2%} to {mean + reach:+.2%}), {len(costs)} blocks"
    )


def kernel_windows(server, out):
    """Three runs with a window after each, so that the later ones show what CUPTI leaves behind."""
    for number in range(3):
        result = diagnose(server.url, ONE, out=out / str(number), html=False, kernels="after")
        run = read_run(Path(result.run))
        (window,) = run.rows(KernelWindow)
        ends_ns = run.column(Step, "end_ns")
        inside = ends_ns[(ends_ns > window.start_ns) & (ends_ns < window.end_ns)]
        paused = [(p.end_ns - p.start_ns) // 10**6 for p in run.rows(Pause) if p.kind == "probe"]
        yield (
            f"TPOT before the window {result.stages[0].tpot_ms.mean:.2f} ms, in it "
            f"{np.median(np.diff(inside)) / 1e6:.2f} ms; opening and closing took {paused} ms"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("out", type=Path)
    parser.add_argument("--models", type=Path, default=Path("models"))
    parser.add_argument("--seconds", type=float, default=40)
    options = parser.parse_args()
    with ExitStack() as stack:
        for name, server in vars(start_servers(stack, options.models, ("small", "large"))).items():
            out = options.out / name
            for blocks in (probe_blocks, deep_blocks):
                cost = interleaved(server, blocks(server), options.seconds, out / blocks.__name__)
                print(name, blocks.__name__, cost, flush=True)
            for line in kernel_windows(server, out / "kernels"):
                print(name, line, flush=True)


if __name__ == "__main__":
    main()
