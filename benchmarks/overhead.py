"""What the probe, `--deep` and a kernel window cost in TPOT, on vLLM on a GPU.

    python benchmarks/overhead.py OUT_DIR --models DIR [--seconds S] [--only MEASURE...]

One stream runs throughout while the observer is switched on and off. Each block with it is
compared with the mean of the blocks before and after; the interval is the 95% one of the mean.
The probe is measured whole in blocks of half a second, and more finely as the sum of its hooks,
in blocks of a few steps, and of all the CPU time of its writer. The stack sampler's is given apart.
"""

import argparse
import json
import os
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

import numpy as np
from alternation import BLOCK_STEPS

from stallscope import Load, bench, diagnose
from stallscope.comparison.intervals import t_quantile
from stallscope.lab.faults import call_worker
from stallscope.lab.gpu_servers import LARGE, SMALL, engine_pid, start_in_parallel, vllm_gpu_command
from stallscope.observe.deep.calls import CudaCalls
from stallscope.observe.deep.switches import Switches
from stallscope.observe.probe_reader import find_spools
from stallscope.run.clock import now_ns
from stallscope.run.probe_tables import Execution, KernelWindow, Pause, Step
from stallscope.run.reader import read_run
from stallscope.run.spool import ProbeCommand
from stallscope.run.tables import Chunk

_SETTLE_NS = 40_000_000
_MIN_BLOCKS = 4
_STACKS_S = 60
_ONE_STREAM = Load(input_tokens=128, output_tokens=128, duration=3)
_LONG_ANSWER = Load(input_tokens=128, output_tokens=4096, requests=1)


def probe_blocks(server):
    """Off means that every hook is removed. A block ends with the flush that writes its rows."""
    engine, frontend = find_spools([engine_pid(server)]) + find_spools([server.pid])

    def switch(on):
        for spool in (frontend, engine):
            spool.order(ProbeCommand(recording=on, stacks_s=_STACKS_S))
        while not engine.answered():
            time.sleep(0.002)
        return now_ns()

    try:
        on, start_ns = False, switch(False)
        while True:
            time.sleep(0.1)
            end_ns = switch(not on)
            # A flush delays a token or two, and the next ones catch up. The flush that ends a
            # block without the probe puts the hooks back, which only this benchmark needs.
            yield start_ns + _SETTLE_NS, end_ns + (_SETTLE_NS if on else -_SETTLE_NS)
            on, start_ns = not on, end_ns
    finally:
        for spool in (frontend, engine):
            spool.order(ProbeCommand())


def deep_blocks(server):
    def block():
        start_ns = now_ns()
        time.sleep(2)
        return start_ns, now_ns()

    while True:
        yield block()
        with ExitStack() as stack:
            for poller in (CudaCalls([engine_pid(server)]), Switches([engine_pid(server)])):
                poller.start(lambda row: None)
                stack.callback(poller.stop)
                assert not poller.missing, poller.missing
            timed = block()
        yield timed


def compare(tpot_ms, on):
    """The mean TPOT without, the share that the blocks `on` add, and the interval's half-width."""
    if len(on) < _MIN_BLOCKS:
        raise SystemExit(f"only {len(on)} blocks fitted in; raise --seconds")
    on = np.array(on)
    without_ms = (tpot_ms[on - 1] + tpot_ms[on + 1]) / 2
    costs = (tpot_ms[on] - without_ms) / without_ms.mean()
    t = t_quantile(len(on) - 1, 0.95)
    return without_ms.mean(), costs.mean(), t * costs.std(ddof=1) / len(on) ** 0.5


def by_parts(server, seconds, out):
    def timed(method, name):
        call_worker(server, method)
        bench(server.url, _LONG_ANSWER, out=out / name, html=False)
        (out / f"{name}.json").write_bytes(reply := call_worker(server, "end_timing"))
        return json.loads(reply)["results"][0]

    def threads(stacks_s):
        (spool,) = find_spools([engine_pid(server)])
        spool.order(ProbeCommand(stacks_s=stacks_s))
        while not spool.answered():
            time.sleep(0.01)
        plain = timed("time_steps", f"plain-{stacks_s}")
        return plain["writer_ns"] / plain["elapsed_ns"]

    with_stacks, writer = threads(_STACKS_S), threads(0)
    blocks_ms, on, until = np.empty((0, BLOCK_STEPS)), [], time.monotonic() + seconds
    while time.monotonic() < until:
        steps_ms = np.diff(timed("alternate_probe", str(len(on)))["stamps_ns"]) / 1e6
        more = steps_ms[: len(steps_ms) // BLOCK_STEPS * BLOCK_STEPS].reshape(-1, BLOCK_STEPS)
        on += range(len(blocks_ms) + 1, len(blocks_ms) + len(more) - 1, 2)
        blocks_ms = np.concatenate([blocks_ms, more])
    # The first step of a block holds the switch, and the second takes in the results of the first.
    without_ms, hooks, half_width = compare(blocks_ms[:, 2:].mean(axis=1), on)
    return (
        f"TPOT {without_ms:.2f} ms, hooks {hooks:+.2%} and writer {writer:.2%}: "
        f"{_interval(hooks + writer, half_width)}, {len(on)} blocks; "
        f"stacks add {with_stacks - writer:.2%} during one answer"
    )


def _interval(cost, half_width):
    return f"{cost:+.2%} ({cost - half_width:+.2%} to {cost + half_width:+.2%})"


def interleaved(server, blocks, seconds, out):
    """`blocks` start with the observer off, and alternate."""
    # Short answers, so that the context adds as much to each block.
    load = replace(_LONG_ANSWER, output_tokens=512, requests=None, duration=seconds)
    with ThreadPoolExecutor(1) as pool:
        running, spans = pool.submit(bench, server.url, load, out=out / "run", html=False), []
        while not running.done():
            spans.append(next(blocks))
        blocks.close()
    run = read_run(Path(running.result().run))
    times_ns, requests = run.column(Chunk, "time_ns"), run.column(Chunk, "request")
    # The time to an answer's first token is no part of TPOT.
    later = np.diff(requests, prepend=-1) == 0
    spent_ns = np.cumsum(np.diff(times_ns, prepend=0) * later)
    so_far = np.cumsum(run.column(Chunk, "tokens") * later)
    first, last = np.searchsorted(times_ns, np.array(spans).T).clip(max=len(times_ns) - 1)
    tpot_ms = (spent_ns[last] - spent_ns[first]) / np.maximum(so_far[last] - so_far[first], 1) / 1e6
    whole = (first > 0) & (last < len(times_ns) - 1)
    on = [i for i in range(1, len(spans) - 1, 2) if whole[i - 1 : i + 2].all()]
    without_ms, cost, half_width = compare(tpot_ms, on)
    return f"TPOT {without_ms:.2f} ms, {_interval(cost, half_width)}, {len(on)} blocks"


def kernel_windows(server, out):
    """Three runs with a window after each, so the later ones show whether CUPTI left a cost."""
    for number in range(3):
        result = diagnose(
            server.url, _ONE_STREAM, out=out / str(number), html=False, kernels="after"
        )
        run = read_run(Path(result.run))
        (window,) = run.rows(KernelWindow)
        ends_ns = run.column(Step, "end_ns")
        inside = ends_ns[(ends_ns > window.start_ns) & (ends_ns < window.end_ns)]
        paused = [(p.end_ns - p.start_ns) // 10**6 for p in run.rows(Pause) if p.kind == "probe"]
        launch_ns = run.column(Execution, "launched_ns") - run.column(Execution, "forward_ns")
        yield (
            f"a graph's launch takes {np.median(launch_ns) / 1e3:.0f} us; "
            f"TPOT before the window {result.stages[0].tpot_ms.mean:.2f} ms, in it "
            f"{np.median(np.diff(inside)) / 1e6:.2f} ms; opening and closing took {paused} ms"
        )


def main():
    measures = {
        "parts": lambda *run: [by_parts(*run)],
        "probe": lambda server, *run: [interleaved(server, probe_blocks(server), *run)],
        "deep": lambda server, *run: [interleaved(server, deep_blocks(server), *run)],
        "kernels": lambda server, _, out: kernel_windows(server, out),
    }
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("out", type=Path)
    parser.add_argument("--models", type=Path, default=Path("models"))
    parser.add_argument("--seconds", type=float, default=90, help="a round of deep takes 15")
    parser.add_argument("--only", nargs="+", choices=measures, default=list(measures))
    options = parser.parse_args()
    os.environ["PYTHONPATH"] = f"{Path(__file__).parent.resolve()}:{os.getenv('PYTHONPATH', '')}"
    extension, sizes = "--worker-extension-cls=alternation.Alternation", (SMALL, LARGE)
    commands = [vllm_gpu_command(Path("vllm"), options.models / size, extension) for size in sizes]
    with start_in_parallel(commands) as servers:
        for size, server in zip(sizes, servers, strict=True):
            if isinstance(server, Exception):
                raise server
            for name in (name for name in measures if name in options.only):
                for line in measures[name](server, options.seconds, options.out / size / name):
                    print(size, name, line, flush=True)


if __name__ == "__main__":
    main()
