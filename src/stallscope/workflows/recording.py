"""Sends a load while the samplers watch, and leaves a run on disk."""

import os
import platform
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from stallscope import __version__
from stallscope.engines.address import Address
from stallscope.engines.discovery import Discovery, discover
from stallscope.engines.settings import with_command_line
from stallscope.errors import Interrupted
from stallscope.load.options import Load
from stallscope.load.plan import Plan, plan_load
from stallscope.load.tally import Tally
from stallscope.load.traffic.caching import describe_isolation
from stallscope.observe import conditions
from stallscope.observe.host import HostSampler
from stallscope.observe.listener import check_pid, command_line, find_server
from stallscope.observe.scraper import Scraper
from stallscope.observe.tree import ProcessTree
from stallscope.run.clock import map_wall_clock, now_ns
from stallscope.run.manifest import Blindspot, Caches, Ending, Manifest
from stallscope.run.writer import RunWriter, check_unused, new_run_path
from stallscope.workflows.loading import Loading, Progress


@dataclass(frozen=True)
class Recording:
    """`failure` and `write_error` hold what the run does not: text from the server and the OS."""

    path: Path
    failure: str | None
    write_error: str | None


@dataclass(frozen=True)
class _Host:
    sampler: HostSampler | None = None
    arguments: tuple[str, ...] = ()
    engine_cpus: frozenset[int] = frozenset()
    missing: tuple[Blindspot, ...] = ()


def record(
    command: str,
    address: Address,
    load: Load,
    *,
    pid: int | None,
    out: Path | None,
    progress: Progress | None,
) -> Recording:
    """`bench` records the client and the engine's metrics; `diagnose` adds the host."""
    diagnosing = command == "diagnose"
    path = out or new_run_path()
    check_unused(path)
    if pid is not None:
        check_pid(pid)
    plan = plan_load(load, default_warmup=int(diagnosing))
    found = discover(address, plan.named_model, load.timeout)
    plan, tally = plan.for_model(found.model), Tally()
    host = _find_host(address, found, pid, tally) if diagnosing else _Host()
    writer = RunWriter(path, _manifest(command, found, plan, host))
    loading = Loading(address, found.engine, plan, writer, tally, progress)
    with _away_from(host.engine_cpus):
        _run(writer, loading, Scraper(address, found.engine), host.sampler, diagnosing)
    return Recording(
        path,
        failure=tally.first_failure.message if tally.first_failure else None,
        write_error=writer.error.strerror if writer.error else None,
    )


def _find_host(address: Address, found: Discovery, pid: int | None, tally: Tally) -> _Host:
    root = find_server(address, pid)
    if isinstance(root, Blindspot):
        return _Host(missing=(root,))
    tree = ProcessTree(root, found.engine.roles)
    sampler = HostSampler(tree, lambda: tally.workers_ns)
    return _Host(
        sampler, tuple(command_line(root)), frozenset(tree.engine_cpus()), tuple(sampler.missing)
    )


def _manifest(command: str, found: Discovery, plan: Plan, host: _Host) -> Manifest:
    return Manifest(
        command=command,
        started_ns=now_ns(),
        wall_clock=map_wall_clock(),
        versions={"stallscope": __version__, "python": platform.python_version()},
        workload=plan.workload,
        server=with_command_line(found.server, found.engine, host.arguments),
        hardware=conditions.describe_hardware(host.sampler.gpu_names if host.sampler else ()),
        caches=Caches(
            prefix=describe_isolation(plan, found.engine),
            page=conditions.describe_page_cache(host.sampler is not None),
            compile=conditions.describe_compile_cache(plan.workload.warmup),
        ),
        missing=host.missing,
    )


def _run(
    writer: RunWriter,
    loading: Loading,
    scraper: Scraper,
    sampler: HostSampler | None,
    diagnosing: bool,
) -> None:
    ending, tally = Ending.RECORDER_GONE, loading.tally
    try:
        if sampler:
            sampler.start(writer.emit)
        loading.warm_up()
        scraper.start(writer.emit)
        loading.run_stages()
        scraper.stop(patient=not loading.stopped, linger=diagnosing)
        if diagnosing and tally.ok and (tally.overlapped or scraper.saw_several):
            loading.probe_batch_cost()
        ending = Ending.SERVER_GONE if tally.server_gone else Ending.COMPLETE
        ending = Ending.WORKER_GONE if tally.worker_lost else ending
    except KeyboardInterrupt:
        ending = Ending.INTERRUPTED
        raise Interrupted(writer.path) from None
    finally:
        try:
            scraper.stop(patient=False, linger=False)
            if sampler:
                sampler.stop()
        finally:
            writer.close(ending, tuple(scraper.missing))


@contextmanager
def _away_from(cpus: frozenset[int]) -> Iterator[None]:
    """Keep this thread, and those it starts, off a pinned engine's CPUs if there are others."""
    allowed = os.sched_getaffinity(0) if cpus else set()
    if not allowed - cpus:
        yield
        return
    os.sched_setaffinity(0, allowed - cpus)
    try:
        yield
    finally:
        os.sched_setaffinity(0, allowed)
