"""The faults that `accuracy.py` injects into vLLM on a GPU.

`--models` holds the configurations of two models, whose weights are random. Triton's cache must be
empty for the first case.
"""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import psutil

from stallscope import Load, bench
from stallscope.lab import faults
from stallscope.lab.processes import spare_cpu
from stallscope.lab.servers import LabServer, serve, vllm_gpu_command
from stallscope.lab.vllm_faults import BLOCK_HEADER

_ROOM_FOR_8B = "--kv-cache-memory-bytes=5000000000"
SERVERS = {
    "small": ("qwen2.5-0.5b",),
    "large": ("qwen3-8b", _ROOM_FOR_8B),
    "serial": ("qwen3-8b", _ROOM_FOR_8B, "--no-async-scheduling"),
    "eager": ("qwen2.5-0.5b", "--enforce-eager"),
    "narrow": ("qwen2.5-0.5b", "--max-num-seqs=2"),
    "small_cache": ("qwen2.5-0.5b", "--kv-cache-memory-bytes=100000000", "--max-model-len=4096"),
    # vLLM's older model runner, which mixtures of experts use, in a worker process of its own.
    "older_runner": ("qwen2.5-0.5b", "--distributed-executor-backend=mp"),
}
HEAVY = {"n": 8, "logprobs": 20, "temperature": 1.0}
EIGHT = Load(concurrency=8, input_tokens=128, output_tokens=128, duration=3, warmup=8)
ONE = Load(input_tokens=128, output_tokens=128, duration=3)


@dataclass(frozen=True)
class Case:
    """`cause` is what must come first, or None if there must be no finding."""

    name: str
    cause: str | None
    server: LabServer
    load: Load
    fault: Callable = nullcontext
    # The server without the fault, where that is another one.
    fixed: LabServer | None = None
    # The load without the fault, where the fault is in the load.
    fixed_load: Load | None = None
    # The fault is the server's cold state, so no run may come before it.
    cold: bool = False
    # For the faulty run alone.
    options: dict = field(default_factory=dict)


def start_servers(stack, models, names=tuple(SERVERS), probed=True):
    """Side by side, since a start is mostly one CPU's work. Each engine thread gets its own CPU."""
    # The pool stays open: a lab process dies with the thread that started it.
    pool = stack.enter_context(ThreadPoolExecutor(len(names)))
    extra = [*faults.VLLM_FAULT_FLAGS, "--worker-extension-cls=alternation.Alternation"] * probed
    os.environ["PYTHONPATH"] = f"{Path(__file__).parent.resolve()}:{os.getenv('PYTHONPATH', '')}"
    commands = [
        [
            *["env", "VLLM_USE_V2_MODEL_RUNNER=0"] * (name == "older_runner"),
            *vllm_gpu_command(models / SERVERS[name][0], *SERVERS[name][1:], *extra),
        ]
        for name in names
    ]
    servers = list(pool.map(stack.enter_context, [serve(c, probed=probed) for c in commands]))
    for index, server in enumerate(servers):
        os.sched_setaffinity(engine_pid(server), {spare_cpu() - 2 * index})
    return SimpleNamespace(**dict(zip(names, servers, strict=True)))


def engine_pid(server):
    (engine,) = [p for p in psutil.Process(server.pid).children() if "EngineCor" in p.name()]
    return engine.pid


def busy_loops(server, count):
    return faults.busy_loops(min(os.sched_getaffinity(engine_pid(server))), count)


def vllm_gpu_cases(stack, options):
    servers = start_servers(stack, options.models, probed=not options.no_probe)
    return cases_on(servers, stack.enter_context(faults.gpu_neighbour()), options.out)


def cases_on(servers, gpu_neighbour, out):
    """A generator, since Triton must be warmed after the first case and before the others."""
    small, large, older = servers.small, servers.large, servers.older_runner
    with_logprobs = replace(EIGHT, duration=None, requests=32, warmup=0, extra_body={"logprobs": 1})
    yield Case("0.5b-cold-compile", "jit-compile", small, with_logprobs, cold=True)

    heavy = partial(faults.other_client, small, input_tokens=128, output_tokens=128, sampling=HEAVY)
    small_prompts = partial(faults.other_client, small, input_tokens=30_000)
    large_prompts = partial(faults.other_client, large, input_tokens=12_000)
    many = replace(EIGHT, concurrency=32, input_tokens=256, output_tokens=512, duration=None)
    many = replace(many, requests=64, warmup=0)
    _warm(servers, many, out, heavy, small_prompts, large_prompts)
    mix = {"ordinary": {"weight": 7}, "heavy": {"weight": 1, "extra_body": HEAVY}}
    blocked = {"headers": {BLOCK_HEADER: "40"}}
    yield from [
        Case("8b-healthy", None, large, EIGHT),
        Case("8b-healthy-1-stream", None, large, ONE),
        Case("0.5b-healthy", None, small, EIGHT),
        Case("0.5b-healthy-1-stream", None, small, ONE),
        Case("0.5b-healthy-32-streams", None, small, many),
        Case("0.5b-older-runner-healthy", None, older, EIGHT),
        Case(
            "0.5b-older-runner-gc",
            "gc-pause",
            older,
            EIGHT,
            _in_worker(older, "collect_large_heap"),
        ),
        Case("0.5b-long-prompts-nonstop", "prefill-interference", small, EIGHT, small_prompts),
        Case("0.5b-heavy-neighbour", "heavy-sampling", small, EIGHT, heavy),
        Case("0.5b-neighbours", "cpu-contention", small, EIGHT, partial(busy_loops, small, 3)),
        Case("0.5b-eager", "launch-bound", servers.eager, replace(ONE, warmup=0), fixed=small),
        Case("0.5b-small-kv", "kv-preemption", servers.small_cache, many, fixed=small),
        Case("8b-gpu-neighbour", "gpu-contention", large, EIGHT, gpu_neighbour),
        Case("8b-sync", "host-sync", large, EIGHT, _in_worker(large, "synchronise_in_sampler")),
        Case("8b-no-overlap", "host-sync", servers.serial, EIGHT, fixed=large),
        Case("0.5b-gc", "gc-pause", small, EIGHT, _in_worker(small, "collect_large_heap")),
        Case("0.5b-blocked-frontend", "frontend-bound", small, EIGHT, options=blocked),
        Case("0.5b-two-slots", "queueing", servers.narrow, EIGHT, fixed=small),
        Case(
            "8b-long-prompts",
            "prefill-interference",
            large,
            EIGHT,
            partial(large_prompts, pause_s=1),
        ),
        Case("8b-neighbours", "cpu-contention", large, EIGHT, partial(busy_loops, large, 3)),
        Case(
            "0.5b-heavy-class", "heavy-sampling", small, replace(EIGHT, mix=mix), fixed_load=EIGHT
        ),
    ]


def _in_worker(server, name):
    return partial(faults.worker_fault, server, name)


def _warm(servers, many, out, *neighbours):
    """Every kind of request and batch, on all servers at once."""

    def warm(name):
        for index, load in enumerate([ONE, EIGHT, many]):
            load = replace(load, duration=None, requests=load.concurrency or 1, output_tokens=8)
            bench(getattr(servers, name).url, load, out=out / f"warm-{name}-{index}", html=False)

    with ThreadPoolExecutor() as pool, neighbours[0](), neighbours[1](), neighbours[2]():
        list(pool.map(warm, vars(servers)))
