"""Sends a load while the samplers watch, and leaves a run on disk."""

from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec.structs import replace

from stallscope.engines.address import Address
from stallscope.engines.discovery import Discovery, discover
from stallscope.engines.logs.reading import read_log
from stallscope.engines.replica_list import ReplicaList
from stallscope.errors import InputError, Interrupted
from stallscope.launch.log import private_log
from stallscope.load.options import Load
from stallscope.load.plan import Plan, plan_load
from stallscope.load.tally import Tally
from stallscope.load.traffic.caching import describe_isolation
from stallscope.load.trials import Questions
from stallscope.observe import conditions
from stallscope.observe.affinity import away_from
from stallscope.run.clock import map_wall_clock, now_ns
from stallscope.run.manifest import Caches, Ending, Hardware, Manifest, MissingSignal
from stallscope.run.writer import RunWriter, check_unused, new_run_path
from stallscope.units import counted
from stallscope.workflows import startup_facts
from stallscope.workflows.instruments import Access, Instruments
from stallscope.workflows.load_runner import LoadRunner, Progress
from stallscope.workflows.profiling import record_profile, with_profiler
from stallscope.workflows.replicas import ReplicaObservers, behind, contact_all
from stallscope.workflows.server_observer import ServerObserver

if TYPE_CHECKING:
    from stallscope.fleet.actor_group import ActorGroup
    from stallscope.workflows.cluster.deployment import Deployment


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
    # The server's own command, if its process was seen.
    command: tuple[str, ...] = ()


def record(
    address: Address,
    load: Load,
    access: Access | None,
    *,
    out: Path | None,
    progress: Progress | None,
    metrics: Address | None = None,
    replicas: ReplicaList | None = None,
    afterwards: Callable[[], None] | None = None,
    fitting_s: float | None = None,
) -> Recording:
    """Without `access`, as for `bench`, only the client and the engine's metrics are recorded.

    `metrics` is the one engine behind a proxy, and `replicas` are several.
    `afterwards` is called after a load that worked, while a launched server still runs.
    With `fitting_s`, the load of `predict` is sent for so long, with the fields of `load`.
    """
    path = out or new_run_path()
    check_unused(path)
    if replicas and load.ray is not None:
        raise InputError("--ray finds the replicas itself; leave it or their list out")
    if access:
        access.check(address, on_cluster=load.ray is not None, several=replicas is not None)
    log = read_log(access.log) if access and access.log else None
    plan, tally = plan_load(load, default_warmup=int(access is not None)), Tally()
    plan = plan.fitting(fitting_s) if fitting_s else plan
    with (
        _actor_group(load.ray) as actors,
        with_profiler(access or Access()) as started,
        private_log("server") as output,
        started.serving(address, output) as ready_after_s,
    ):
        found = discover(address, plan.named_model, load.timeout, metrics)
        several = None
        if replicas:
            contacted = contact_all(replicas.read(), load.timeout)
            found = behind(found, contacted)
            several = ReplicaObservers(contacted, access, lambda: tally.workers_ns)
            if access and load.warmup is None:
                plan = plan.warming(len(contacted))
        plan = plan.for_server(found.model, found.ignored_fields())
        direct, here = metrics or address, None if actors or several else access
        instruments = Instruments(direct, found.engine, here, lambda: tally.workers_ns)
        if here and not _names_rank(address, found):
            plan = plan.for_engines(found.count_engines(), pinned=not instruments.probed)
        observer = ServerObserver(direct, found, instruments)
        manifest = observer.describe(_manifest(found, plan, access, ready_after_s))
        if several:
            manifest = replace(manifest, parts=several.parts)
        elif access:
            manifest = (
                startup_facts.with_launched_log(manifest, output.source, instruments.root)
                if access.launch
                else startup_facts.with_given_log(manifest, log)
            )
        deployment = None
        if actors:
            from stallscope.workflows.cluster.deployment import Deployment

            deployment = Deployment(actors, direct, found, access, observer)
            deployment.start_senders(address, plan)
        # Without the model there is no floor for the peaks to give.
        measured = instruments.with_cpus_measured if manifest.model else None
        hardware = measured(manifest.hardware) if measured else manifest.hardware
        manifest = replace(manifest, hardware=hardware, started_ns=now_ns())
        writer = RunWriter(path, manifest)
        emit, send = instruments.wrap_load_emit(writer.emit), actors.send if actors else None
        runner = LoadRunner(address, found.engine, plan, writer, tally, progress, emit, send)
        with away_from((several or instruments).engine_cpus):
            questions = None
            if access and access.trials and plan.all_streamed:
                shapes = bool(manifest.model) and not instruments.probed
                questions = partial(Questions, base_model=found.base_model(), shapes=shapes)
            _run(writer, runner, deployment or several or observer, access, questions, measured)
            if started.profile and tally.ok and not runner.stopped:
                runner.show_phase("Profiling a few requests")
                record_profile(path, address, found.engine, plan, manifest, instruments)
        if afterwards and tally.ok and not runner.stopped:
            afterwards()
        if access and access.launch:
            runner.show_phase("Stopping the server")
        failed = output.used and (tally.server_gone or not tally.ok)
        output.kept |= failed
    runner.show_phase("Analysing")
    return Recording(
        path,
        failure=tally.first_failure.message if tally.first_failure else None,
        write_error=writer.error.strerror if writer.error else None,
        succeeded=tally.ok > 0,
        log=output.path if failed else None,
        command=tuple(instruments.arguments),
    )


def _names_rank(address: Address, found: Discovery) -> bool:
    """Whether the user's own header chooses the data-parallel engine."""
    return (found.engine.rank_header or "").lower() in map(str.lower, address.headers)


def _actor_group(ray: str | None) -> AbstractContextManager["ActorGroup | None"]:
    if ray is None:
        return nullcontext()
    from stallscope.workflows.cluster.deployment import actor_group_on

    return actor_group_on(ray)


def _manifest(
    found: Discovery, plan: Plan, access: Access | None, ready_after_s: float | None
) -> Manifest:
    return Manifest(
        command="diagnose" if access else "bench",
        started_ns=now_ns(),
        wall_clock=map_wall_clock(),
        versions=conditions.VERSIONS,
        workload=plan.workload,
        server=replace(found.server, ready_after_s=ready_after_s),
        hardware=conditions.describe_hardware(None),
        caches=Caches(
            prefix=describe_isolation(plan, found.engine),
            page=conditions.describe_page_cache(False),
            compile=f"left as found, then warmed by {counted(plan.workload.warmup, 'request')}",
        ),
        deep=bool(access and access.deep),
    )


def _run(
    writer: RunWriter,
    runner: LoadRunner,
    observer: "ServerObserver | ReplicaObservers | Deployment",
    access: Access | None,
    questions: Callable[[float], Questions] | None,
    measured: Callable[[Hardware], Hardware] | None,
) -> None:
    ending, tally = Ending.RECORDER_GONE, runner.tally
    try:
        observer.start(writer)
        runner.warm_up()
        observer.begin_load(runner.with_live_stats(writer.emit))
        runner.run_stages()
        batched = observer.end_load(not runner.stopped) or tally.overlapped or tally.drafted
        if tally.ok and not runner.stopped and measured:
            writer.amend(hardware=measured(writer.manifest.hardware))
        batched &= runner.plan.generates and not writer.manifest.workload.fitting
        if access and tally.ok and batched:
            runner.run(runner.driver.probe_batch_cost)
        # A server that fails requests is given no more of them.
        if questions and tally.ok and not tally.failed:
            runner.show_phase("Varying the requests")
            runner.run(runner.driver.run_trials, questions(runner.load_s))
        if tally.ok and observer.ask_for_kernels():
            runner.run(runner.driver.fill_kernel_window)
        ending = Ending.SERVER_GONE if tally.server_gone else Ending.COMPLETE
        ending = Ending.WORKER_GONE if tally.worker_lost else ending
    except KeyboardInterrupt:
        ending = Ending.INTERRUPTED
        raise Interrupted(writer.path) from None
    finally:
        missing: tuple[MissingSignal, ...] = ()
        try:
            missing = observer.stop()
        finally:
            writer.close(ending, missing)
