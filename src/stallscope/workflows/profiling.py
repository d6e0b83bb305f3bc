"""Has the engine profile a few requests, just after it has served as many without the profiler."""

from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path

import msgspec

from stallscope.engines.address import Address
from stallscope.engines.catalogue import WITH_METRICS
from stallscope.engines.engine import Engine
from stallscope.engines.profiler import Profiler
from stallscope.errors import InputError, Interrupted
from stallscope.launch.cleanup import temporary_folder
from stallscope.load.plan import Plan
from stallscope.load.tally import Tally
from stallscope.observe.files import as_seen_by
from stallscope.run.clock import now_ns
from stallscope.run.manifest import (
    PROFILE_LOAD,
    PROFILE_TRACE,
    Ending,
    Manifest,
    MissingSignal,
    Stage,
)
from stallscope.run.trace_options import TraceOptions
from stallscope.run.writer import RunWriter
from stallscope.workflows.instruments import Access, Instruments
from stallscope.workflows.load_runner import LoadRunner

_SIGNAL = "the engine's profile"
# The engine answers once it has written its trace.
_TIMEOUT_S = 600.0


class _NoProfile(Exception):
    """With the reason, and the step that would help."""


@contextmanager
def with_profiler(access: Access) -> Iterator[Access]:
    """A server that is started for a profile gets its profiler, unless its command names one."""
    if not (access.profile and access.launch and access.profile_dir is None):
        yield access
        return
    with temporary_folder() as folder:
        profilers = filter(None, (engine.profiler for engine in WITH_METRICS))
        flags = [flag for profiler in profilers for flag in profiler.flags(access.launch, folder)]
        yield replace(access, launch=[*access.launch, *flags])


def record_profile(
    path: Path,
    address: Address,
    engine: Engine,
    plan: Plan,
    manifest: Manifest,
    instruments: Instruments,
) -> None:
    """The rounds are a run of their own, so that no profiled request counts in the headline."""
    width = max(stage.concurrency or 1 for stage in plan.workload.stages)
    stages = (Stage(width, requests=width),) * 2
    workload = msgspec.structs.replace(plan.workload, stages=stages, slo=None, find_max_rate=False)
    rounds = msgspec.structs.replace(
        manifest, command="bench", started_ns=now_ns(), workload=workload, missing=()
    )
    writer, missing, ending = RunWriter(path / PROFILE_LOAD, rounds), [], Ending.COMPLETE
    plan = replace(plan, workload=workload)
    runner = LoadRunner(address, engine, plan, writer, Tally(), None, writer.emit)
    try:
        if not (profiler := engine.profiler):
            raise _NoProfile("this engine has no profiler that can be driven", "use `trace`")
        folder = _folder(profiler, instruments)
        before = set(folder.rglob("*"))
        runner.run(runner.driver.short_round, 0)
        with _profiling(address, profiler):
            runner.run(runner.driver.short_round, 1)
        _import(sorted(set(folder.rglob("*.json*")) - before), path / PROFILE_TRACE, manifest)
    except _NoProfile as problem:
        missing.append(MissingSignal(_SIGNAL, *problem.args))
    except KeyboardInterrupt:
        ending = Ending.INTERRUPTED
        raise Interrupted(path) from None
    finally:
        writer.close(ending, tuple(missing))


def _folder(profiler: Profiler, instruments: Instruments) -> Path:
    if instruments.access and instruments.access.profile_dir:
        return instruments.access.profile_dir
    if instruments.root is None:
        raise _NoProfile("the server's process was not seen", "name its folder with --profile-dir")
    if (folder := profiler.folder(instruments.arguments)) is None:
        raise _NoProfile(
            "the server's command names no folder for it",
            f"start it through stallscope or with {profiler.enable}, or give --profile-dir",
        )
    return as_seen_by(instruments.root, Path(folder))


@contextmanager
def _profiling(address: Address, profiler: Profiler) -> Iterator[None]:
    def order(route: str) -> None:
        try:
            status = address.post(route, _TIMEOUT_S).status
        except OSError as error:
            raise _NoProfile(f"{route} failed: {error}", "see the server's log") from error
        if status != 200:
            raise _NoProfile(f"{route} gave HTTP {status}", f"start it with {profiler.enable}")

    try:
        order(profiler.start_route)
        yield
    except KeyboardInterrupt:
        # A profiler that is left on slows the server, and fills its memory.
        with suppress(_NoProfile):
            order(profiler.stop_route)
        raise
    order(profiler.stop_route)


def _import(files: list[Path], out: Path, manifest: Manifest) -> None:
    from stallscope.traces.importing import import_traces

    if not files:
        raise _NoProfile("no new trace appeared in its folder", "check --profile-dir")
    try:
        import_traces(files, out, question=TraceOptions(manifest.model))
    except InputError as error:
        raise _NoProfile(str(error), "see the server's log") from error
