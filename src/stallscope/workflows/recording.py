"""Sends a load while the samplers watch, and leaves a run on disk."""

import os
import platform
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from stallscope import __version__
from stallscope.engines.address import Address, parse_address
from stallscope.engines.discovery import Discovery, discover
from stallscope.engines.settings import with_command_line
from stallscope.errors import Interrupted
from stallscope.load.background import Background
from stallscope.load.driver import Driver
from stallscope.load.options import Load, plan_workload
from stallscope.observe import conditions
from stallscope.observe.host import HostSampler
from stallscope.observe.listener import check_pid, command_line, find_server
from stallscope.observe.scraper import Scraper
from stallscope.observe.tree import ProcessTree
from stallscope.run.clock import map_wall_clock, now_ns
from stallscope.run.manifest import Blindspot, Caches, Ending, Manifest, Workload
from stallscope.run.writer import RunWriter, check_unused, new_run_path

_FLUSH_EVERY_S = 1.0
_KEY_VARIABLES = ("STALLSCOPE_API_KEY", "OPENAI_API_KEY")

# Called about once a second with the numbers of requests that have succeeded and failed.
Progress = Callable[[int, int], None]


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
    url: str,
    load: Load,
    *,
    pid: int | None,
    out: Path | None,
    api_key: str | None,
    progress: Progress | None,
) -> Recording:
    """`bench` records the client and the engine's metrics; `diagnose` adds the host."""
    diagnosing = command == "diagnose"
    address = parse_address(
        url, api_key or next(filter(None, map(os.getenv, _KEY_VARIABLES)), None)
    )
    path = out or new_run_path()
    check_unused(path)
    if pid is not None:
        check_pid(pid)
    found = discover(address, load.model, load.timeout)
    workload = plan_workload(load, found.model, default_warmup=int(diagnosing))
    host = _find_host(address, found, pid) if diagnosing else _Host()
    writer = RunWriter(path, _manifest(command, found, workload, host))
    driver = Driver(address, found.engine, workload, writer.emit)
    with _away_from(host.engine_cpus):
        _run(writer, driver, Scraper(address, found.engine), host.sampler, diagnosing, progress)
    return Recording(
        path,
        failure=driver.first_failure.message if driver.first_failure else None,
        write_error=writer.error.strerror if writer.error else None,
    )


def _find_host(address: Address, found: Discovery, pid: int | None) -> _Host:
    root = find_server(address, pid)
    if isinstance(root, Blindspot):
        return _Host(missing=(root,))
    tree = ProcessTree(root, found.engine.roles)
    sampler = HostSampler(tree)
    return _Host(
        sampler, tuple(command_line(root)), frozenset(tree.engine_cpus()), tuple(sampler.missing)
    )


def _manifest(command: str, found: Discovery, workload: Workload, host: _Host) -> Manifest:
    return Manifest(
        command=command,
        started_ns=now_ns(),
        wall_clock=map_wall_clock(),
        versions={"stallscope": __version__, "python": platform.python_version()},
        workload=workload,
        server=with_command_line(found.server, found.engine, host.arguments),
        hardware=conditions.describe_hardware(host.sampler.gpu_names if host.sampler else ()),
        caches=Caches(
            prefix=found.engine.prefix_cache,
            page=conditions.describe_page_cache(host.sampler is not None),
            compile=conditions.describe_compile_cache(workload.warmup),
        ),
        missing=host.missing,
    )


def _run(
    writer: RunWriter,
    driver: Driver,
    scraper: Scraper,
    sampler: HostSampler | None,
    diagnosing: bool,
    progress: Progress | None,
) -> None:
    def run_flushing(phase: Background) -> None:
        with phase:
            writer.flush()
            while not writer.error and not phase.wait(_FLUSH_EVERY_S):
                writer.flush()
                if progress:
                    progress(driver.ok, driver.failed)

    ending = Ending.RECORDER_GONE
    try:
        if sampler:
            sampler.start(writer.emit)
        run_flushing(Background(driver.warm_up))
        scraper.start(writer.emit)
        run_flushing(Background(driver.run_stages))
        scraper.stop(patient=not (driver.server_gone or writer.error), linger=diagnosing)
        batched = driver.overlapped or scraper.saw_several
        if diagnosing and batched and driver.ok and not driver.server_gone:
            run_flushing(Background(driver.probe_batch_cost))
        ending = Ending.SERVER_GONE if driver.server_gone else Ending.COMPLETE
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
