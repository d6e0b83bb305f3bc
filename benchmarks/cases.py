"""The faults that `accuracy.py` injects into engines on the CPU."""

from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, field, replace
from functools import partial

from stallscope import Load
from stallscope.lab.faults import busy_loops, can_set_quota, cpu_quota, other_client, pauses
from stallscope.lab.processes import spare_cpu
from stallscope.lab.servers import SMALL_CPU_CACHE, LabServer, llama_server, vllm_cpu_server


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
    # A second fault, which stays in the runs that measure the gain.
    background: Callable[[LabServer], object] = nullcontext
    # The fault is the server's cold state, so no run may come before it.
    cold: bool = False
    # For the faulty run alone.
    options: dict = field(default_factory=dict)


def llama_cases(stack, _options):
    roomy, narrow = stack.enter_context(llama_server()), stack.enter_context(llama_server(slots=1))
    cpu = spare_cpu()
    short = Load(input_tokens=8, output_tokens=16, duration=8)
    four = replace(short, concurrency=4, duration=None, requests=16)
    steady = replace(short, rate=0.7, arrival="constant", duration=None, requests=10)
    long_prompts = partial(other_client, roomy, input_tokens=400)
    cases = [
        Case("healthy", None, roomy, Load()),
        Case("healthy-4-streams", None, roomy, four),
        Case("healthy-open-loop", None, roomy, replace(steady, arrival="poisson", rate=0.5)),
        Case("healthy-1-slot", None, narrow, steady),
        Case("paused", None, roomy, short, partial(pauses, roomy, stopped_s=0.3, running_s=0.7)),
        Case("neighbour", "cpu-contention", roomy, short, partial(busy_loops, cpu)),
        Case(
            "neighbours-4-streams",
            "cpu-contention",
            roomy,
            replace(four, requests=8),
            partial(busy_loops, cpu, 2),
        ),
        Case("one-slot", "queueing", narrow, four, fixed=roomy),
        Case(
            "slot-shared-with-others",
            "queueing",
            narrow,
            replace(short, duration=15),
            fixed=roomy,
            background=lambda server: other_client(
                server, input_tokens=4, output_tokens=32, streams=2
            ),
        ),
        Case(
            "long-prompts", "prefill-interference", roomy, Load(), partial(long_prompts, pause_s=2)
        ),
        Case(
            "long-prompts-nonstop",
            "prefill-interference",
            roomy,
            replace(short, output_tokens=6, warmup=0),
            long_prompts,
        ),
    ]
    if can_set_quota():
        quota = partial(cpu_quota, roomy)
        cases += [
            Case("idle-quota", None, roomy, short, partial(quota, 1.5)),
            Case("quota", "cpu-quota", roomy, short, partial(quota, 0.25)),
            Case("quota-on-parent", "cpu-quota", roomy, short, partial(quota, 0.5, on_parent=True)),
            Case("quota-makes-queue", "cpu-quota", narrow, steady, partial(cpu_quota, narrow, 0.3)),
            Case(
                "quota-beside-neighbour",
                "cpu-quota",
                roomy,
                short,
                partial(quota, 0.25),
                background=lambda _: busy_loops(cpu),
            ),
            Case(
                "neighbour-under-idle-quota",
                "cpu-contention",
                roomy,
                short,
                partial(busy_loops, cpu),
                background=lambda _: quota(0.7),
            ),
        ]
    return cases


def vllm_cpu_cases(stack, options):
    start = partial(vllm_cpu_server, options.vllm, probed=not options.no_probe)
    roomy, narrow = stack.enter_context(start()), stack.enter_context(start(slots=1))
    small_cache = stack.enter_context(start(*SMALL_CPU_CACHE))
    short = Load(input_tokens=8, output_tokens=12, duration=8)
    four = replace(short, concurrency=4, duration=None, requests=12)
    cases = [
        Case("healthy", None, roomy, short),
        Case("healthy-4-streams", None, roomy, four),
        Case("neighbour", "cpu-contention", roomy, short, partial(busy_loops, spare_cpu())),
        Case("one-slot", "queueing", narrow, four, fixed=roomy),
        Case(
            "small-kv",
            "kv-preemption",
            small_cache,
            replace(four, endpoint="completions", input_tokens=20, output_tokens=60, requests=8),
            fixed=roomy,
        ),
        Case(
            "long-prompts",
            "prefill-interference",
            roomy,
            short,
            partial(other_client, roomy, input_tokens=600, pause_s=2),
        ),
    ]
    if can_set_quota():
        cases.append(Case("quota", "cpu-quota", roomy, short, partial(cpu_quota, roomy, 0.4)))
    return cases
