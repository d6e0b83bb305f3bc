"""Sends a load while the samplers watch, and leaves a run on disk."""

import os
import platform
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import msgspec

from stallscope.engines.address import Address
from stallscope.engines.discovery import Discovery, discover
from stallscope.engines.logs.reading import read_log
from stallscope.engines.settings import with_command_line
from stallscope.errors import Interrupted
from stallscope.launch.log import private_log
from stallscope.load.options import Load
from stallscope.load.plan import Plan, plan_load
from stallscope.load.tally import Tally
from stallscope.load.traffic.caching import describe_isolation
from stallscope.observe import conditions
from stallscope.observe.scraper import Scraper
from stallscope.run.clock import map_wall_clock, now_ns
from stallscope.run.manifest import Caches, Ending, Manifest
from stallscope.run.writer import RunWriter, check_unused, new_run_path
from stallscope.version import __version__
from stallscope.workflows import starting
from stallscope.workflows.instruments import Access, Instruments
from stallscope.workflows.loading import Loading, Progress
from stallscope.workflows.profiling import record_profile, with_profiler


@dataclass(frozen=True)
class Recording:
    """`failure` and `write_error` hold what the run does not: text from the server and the OS.

    `log` is the output of a launched server that failed.
    """

    path: Path
    failure: str | None
    write_error: str | None
    succeeded: bool
    log: Path | None


def record(
    address: Address,
    load: Load,
    access: Access | None,
    *,
    out: Path | None,
    progress: Progress | None,
    metrics: Address | None = None,
    afterwards: Callable[[], None] | None = None,
) -> Recording:
    """Without `access`, as for `bench`, only the client and the engine's metrics are recorded.

    `afterwards` is called after a load that worked, while a launched server still runs.
    """
    path = out or new_run_path()
    check_unused(path)
    if access:
        access.check(address)
    log = read_log(access.log) if access and access.log else None
    plan, tally = plan_load(load, default_warmup=int(access is not None)), Tally()
    with (
        with_profiler(access or Access()) as started,
        private_log("server") as output,
        started.serving(address, output.path) as ready_after_s,
    ):
        found = discover(address, plan.named_model, load.timeout, metrics)
        plan = plan.for_model(found.model)
        direct = metrics or address
        instruments = Instruments(direct, found.engine, access, lambda: tally.workers_ns)
        manifest = _manifest(found, plan, instruments, ready_after_s)
        if access:
            manifest = starting.with_settings(manifest, found, instruments)
            manifest = (
                starting.with_launched_log(manifest, output.path, instruments.root)
                if access.launch
                else starting.with_given_log(manifest, log)
            )
        if instruments.root is not None:
            from stallscope.workflows.served import with_served_model

            manifest = with_served_model(manifest, found, instruments.root)
        if manifest.model and manifest.model.experts:
            instruments.expect_experts()
        writer = RunWriter(path, manifest)
        emit = instruments.listen_to_load(writer.emit)
        loading = Loading(address, found.engine, plan, writer, tally, progress, emit)
        with _away_from(instruments.engine_cpus):
            _run(writer, loading, Scraper(direct, found.engine), instruments)
            if started.profile and tally.ok and not loading.stopped:
                loading.tell("Profiling a few requests")
                record_profile(path, address, found.engine, plan, manifest, instruments)
        if afterwards and tally.ok and not loading.stopped:
            afterwards()
        if access and access.launch:
            loading.tell("Stopping the server")
        failed = output.path.exists() and (tally.server_gone or not tally.ok)
        output.kept |= failed
    loading.tell("Analysing")
    return Recording(
        path,
        failure=tally.first_failure.message if tally.first_failure else None,
        write_error=writer.error.strerror if writer.error else None,
        succeeded=tally.ok > 0,
        log=output.path if failed else None,
    )


def _manifest(
    found: Discovery, plan: Plan, instruments: Instruments, ready_after_s: float | None
) -> Manifest:
    server = with_command_line(found.server, found.engine, instruments.arguments)
    access, sampler = instruments.access, instruments.sampler
    return Manifest(
        command="diagnose" if access else "bench",
        started_ns=now_ns(),
        wall_clock=map_wall_clock(),
        versions={"stallscope": __version__, "python": platform.python_version()},
        workload=plan.workload,
        server=msgspec.structs.replace(server, ready_after_s=ready_after_s),
        hardware=conditions.describe_hardware(sampler.gpus if sampler else None),
        caches=Caches(
            prefix=describe_isolation(plan, found.engine),
            page=conditions.describe_page_cache(sampler is not None),
            compile=conditions.describe_compile_cache(plan.workload.warmup),
        ),
        deep=bool(access and access.deep),
        missing=tuple(instruments.missing),
    )


def _run(writer: RunWriter, loading: Loading, scraper: Scraper, instruments: Instruments) -> None:
    ending, tally = Ending.RECORDER_GONE, loading.tally
    diagnosing = instruments.access is not None
    try:
        instruments.start(writer.emit)
        loading.warm_up()
        scraper.start(loading.followed(writer.emit))
        instruments.ask_for_kernels("stalls")
        loading.run_stages()
        scraper.stop(patient=not loading.stopped, linger=diagnosing)
        batched = tally.overlapped or scraper.saw_several
        if diagnosing and tally.ok and (batched or tally.drafted or scraper.saw_drafts):
            loading.probe_batch_cost()
        # Last, since CUPTI may leave the engine slower than it found it.
        if tally.ok and instruments.ask_for_kernels("after"):
            loading.fill_kernel_window()
        ending = Ending.SERVER_GONE if tally.server_gone else Ending.COMPLETE
        ending = Ending.WORKER_GONE if tally.worker_lost else ending
    except KeyboardInterrupt:
        ending = Ending.INTERRUPTED
        raise Interrupted(writer.path) from None
    finally:
        try:
            scraper.stop(patient=False, linger=False)
            instruments.stop()
        finally:
            writer.close(ending, (*scraper.missing, *instruments.missed_meanwhile()))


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
