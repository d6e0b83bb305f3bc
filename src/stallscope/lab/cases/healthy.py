"""Healthy servers, some with a condition that looks like a fault but costs no time."""

from dataclasses import replace
from functools import partial
from random import Random

from stallscope.lab import cgroups, faults, proxies
from stallscope.lab.cases.engine import shared_prefix
from stallscope.lab.cases.setup import GPU, LLAMA, Kind, Setup, Variants
from stallscope.lab.processes import other_cpus
from stallscope.units import counted


def no_fault(rng: Random, setup: Setup) -> Variants:
    return _harmless("nothing", setup)


def idle_quota(rng: Random, setup: Setup) -> Variants:
    # On a GPU, the API server and the engine work side by side.
    cpus = round(rng.uniform(1.1, 2) * (3 if setup.engine == GPU else 1), 1)
    limited = setup.with_fault(lambda at: faults.cpu_quota(at.server, cpus))
    return _harmless(f"a quota of {cpus} CPUs", limited)


def idle_limit(rng: Random, setup: Setup) -> Variants:
    gigabytes = rng.randint(1, 4)
    limited = setup.with_fault(lambda at: cgroups.memory_limit(at.server.pid, gigabytes * 10**9))
    return _harmless(f"a memory limit of {gigabytes} GB", limited)


def distant_hog(rng: Random, setup: Setup) -> Variants:
    count = rng.randint(1, 2)
    crowded = setup.with_fault(lambda _: faults.busy_loops(min(other_cpus()), count))
    return _harmless(f"{counted(count, 'loop')} on another CPU", crowded)


def scary_warning(rng: Random, setup: Setup) -> Variants:
    """vLLM on the CPU logs a Triton error in every case."""
    flags = "--n-gpu-layers", str(rng.randint(30, 99))
    return _harmless("the log warns that there is no GPU", setup.with_server(*flags))


def plain_nginx(rng: Random, setup: Setup) -> Variants:
    setup = replace(setup, proxy=proxies.nginx, passes_metrics_url=rng.random() < 0.5)
    return _harmless("nginx with its defaults", setup)


def wide_gateway(rng: Random, setup: Setup) -> Variants:
    most = rng.randint(4, 8) * (4 if setup.engine == GPU else 1)
    setup = replace(setup, proxy=partial(proxies.gateway, connections=most))
    return _harmless(f"a gateway with {most} connections", setup)


def cached_prefix(rng: Random, setup: Setup) -> Variants:
    return _harmless("a long prefix that the cache keeps", shared_prefix(rng, setup))


def _harmless(how: str, setup: Setup) -> Variants:
    return Variants(how, setup, setup)


HEALTHY = Kind("healthy", None, no_fault)
KINDS = (
    *[HEALTHY] * 3,
    Kind("idle-quota", None, idle_quota, needs=("a cpu cgroup",)),
    Kind("idle-limit", None, idle_limit, (LLAMA,), ("a v1 memory cgroup",)),
    Kind("distant-hog", None, distant_hog, needs=("two CPUs",)),
    Kind("scary-warning", None, scary_warning, (LLAMA,)),
    Kind("plain-nginx", None, plain_nginx, needs=("nginx",)),
    Kind("wide-gateway", None, wide_gateway),
    Kind("cached-prefix", None, cached_prefix),
)
