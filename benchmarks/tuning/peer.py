"""Tunes one size of one shape with `stallscope tune` and with vLLM's benchmark_moe.py.

Usage, in vLLM's Python on a GPU: peer.py compile|race BENCHMARK_MOE.py MODEL OUT

The peer compiles its kernels one by one, which takes longer than all the rest. `compile` does that
ahead on many cores and sums their CPU time, so that `race` has only to time the peer's own loop.
Its worker class runs in this process, without Ray. Some of its tiles crash Triton 3.6's compiler,
which ends its loop: add RuntimeError to the `except` in its `tune`.
"""

import json
import multiprocessing
import os
import resource
import runpy
import statistics
import sys
import time
from functools import partial
from pathlib import Path
from unittest.mock import Mock

import torch

from stallscope import tune
from stallscope.run.tuning import Shape
from stallscope.tuning.worker import compiling
from stallscope.tuning.worker.opening import open_bench
from stallscope.tuning.worker.protocol import Check, Compare, Compile, Open

# Qwen3-30B-A3B on three GPUs, for which vLLM ships no file.
SHAPE, RANKS, TOKENS = Shape(128, 8, 2048, 256, "16-bit"), 3, 8
PROBLEM = TOKENS, SHAPE.experts, 2 * SHAPE.inner, SHAPE.hidden, SHAPE.per_token, torch.bfloat16
UNQUANTISED = (False,) * 3


def load(script, out):
    os.environ["TRITON_CACHE_DIR"] = str(out / "peer-cache")
    ray = Mock(remote=lambda **_: lambda worker: worker, get_gpu_ids=lambda: [0], tqdm=iter)
    sys.modules |= dict.fromkeys(("ray", "ray.experimental", "ray.experimental.tqdm_ray"), ray)
    peer = runpy.run_path(script)
    return peer, peer["get_configs_compute_bound"](True, None)


def compile_ahead(script, out):
    bench, _ = open_bench(Open("fused_moe", SHAPE))
    _, space = load(script, out)
    compiling.in_forks = partial(compiling.in_forks, patience_s=1e6)
    bench.answer(Compile([(TOKENS, config) for config in space]))
    time.sleep(1)
    multiprocessing.active_children()
    used = resource.getrusage(resource.RUSAGE_CHILDREN)
    (out / "compiling.json").write_text(json.dumps(used.ru_utime + used.ru_stime))


def race(script, model, out):
    os.environ["TRITON_CACHE_DIR"] = str(out / "own-cache")
    started = time.monotonic()
    result = tune(model, tokens=[TOKENS], tensor_parallel=RANKS, out=out / "own", html=False)
    own, own_s = result.table[0].config or {}, time.monotonic() - started
    print(f"stallscope: {own_s:.0f} s, {result.tried} tried, {own}", flush=True)
    bench, _ = open_bench(Open("fused_moe", SHAPE))
    peer, space = load(script, out)
    started = time.monotonic()
    theirs = peer["BenchmarkWorker"](0).tune(*PROBLEM, *UNQUANTISED, space, None, False)
    loop_s, compiling_s = (
        time.monotonic() - started,
        json.loads((out / "compiling.json").read_text()),
    )
    print(f"peer: {loop_s:.0f} s and {compiling_s:.0f} s compiling, {len(space)} tried, {theirs}")
    print(f"time, stallscope over peer: {own_s / (loop_s + compiling_s):.3f}")
    configs = {"default": {}, "stallscope": own, "peer": theirs}
    for name, config in configs.items():
        each = [peer["benchmark_config"](config, *PROBLEM, *UNQUANTISED) for _ in range(5)]
        print(f"{name}, timed by the peer: {statistics.median(each):.2f} us")
        bench.answer(Check(TOKENS, config))
    for name, rounds in zip(
        configs, bench.answer(Compare(TOKENS, [*configs.values()])), strict=True
    ):
        print(f"{name}, timed by stallscope: {statistics.median(rounds):.2f} us")


if __name__ == "__main__":
    step, script, model, out = sys.argv[1:]
    Path(out).mkdir(parents=True, exist_ok=True)
    compile_ahead(script, Path(out)) if step == "compile" else race(script, model, Path(out))
