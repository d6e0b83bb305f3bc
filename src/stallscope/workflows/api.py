"""The Python API: one function for each command.

The analysis is imported after the recording, so that the first request leaves sooner.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import msgspec

from stallscope.engines.address import parse_address
from stallscope.engines.api_keys import secrets_of, server_address
from stallscope.engines.replica_list import MetricsUrls, ReplicaList, ReplicaSource
from stallscope.errors import InputError
from stallscope.load.options import Load, PathLike
from stallscope.run.experiment import BISECT_COMMAND, EXPERIMENT_COMMAND, PROOF_FILE, PROOF_FOLDER
from stallscope.run.history import HISTORY_COMMAND
from stallscope.run.manifest import PROFILE_LOAD, PROFILE_TRACE, Manifest
from stallscope.run.prediction import PREDICT_COMMAND
from stallscope.run.reader import read_run
from stallscope.run.saved import EXPLAIN_COMMAND
from stallscope.run.stored import command_of
from stallscope.run.trace_reader import is_trace_run
from stallscope.run.trace_tables import TRACE_COMMAND
from stallscope.run.tuning import TUNE_COMMAND
from stallscope.run.watch import SEGMENT_COMMAND, WATCH_COMMAND
from stallscope.workflows.instruments import Access
from stallscope.workflows.load_runner import Progress
from stallscope.workflows.pages import run_name, with_page
from stallscope.workflows.recording import Recording, record
from stallscope.workflows.tracing import analyse_trace

if TYPE_CHECKING:
    from stallscope.comparison.experiment_results import Experiment
    from stallscope.diagnosis.load.analysis import Analysis
    from stallscope.diagnosis.prediction.results import Prediction
    from stallscope.diagnosis.results import Diagnosis, Measurement
    from stallscope.diagnosis.trace.results import TraceDiagnosis
    from stallscope.tuning.results import Tuning

Result = TypeVar("Result", bound="Measurement")


def bench(
    url: str,
    load: Load | None = None,
    *,
    metrics: MetricsUrls = None,
    replicas: ReplicaSource = None,
    out: PathLike | None = None,
    html: bool = True,
    api_key: str | None = None,
    headers: Mapping[str, str] | None = None,
    ca_file: PathLike | None = None,
    progress: Progress | None = None,
) -> Measurement:
    """Send a load to the server at `url`, record it in the directory `out`, and measure it.

    Without `api_key`, the key is that in STALLSCOPE_API_KEY. Failing that, the server of
    OPENAI_BASE_URL, or else OpenAI's own, gets OPENAI_API_KEY.
    `metrics` is the URL of the engine's own /metrics, if a proxy sits at `url`, or a list with that
    of each replica. `replicas` finds them instead: a file, `dns:NAME:PORT` or `router`.
    """
    address = server_address(url, api_key, headers, ca_file)
    listed = ReplicaList(address, metrics, replicas)
    recording = record(
        address,
        load or Load(),
        None,
        out=_path(out),
        progress=progress,
        metrics=listed.only,
        replicas=listed if listed.several else None,
    )
    analysis, manifest = _examine(recording.path)
    result = _with_recording(analysis.measure(), recording, manifest)
    return _with_page(result, analysis, recording.path) if html else result


def diagnose(
    url: str,
    load: Load | None = None,
    *,
    pid: int | None = None,
    log: PathLike | None = None,
    launch: Sequence[str] | None = None,
    ready_timeout: float | None = None,
    deep: bool = False,
    kernels: str | None = None,
    dcgm: str | None = None,
    profile: bool = False,
    profile_dir: PathLike | None = None,
    trials: bool = True,
    prove: bool = False,
    time_budget: float | None = None,
    announce: Callable[[str], None] | None = None,
    metrics: MetricsUrls = None,
    replicas: ReplicaSource = None,
    out: PathLike | None = None,
    html: bool = True,
    api_key: str | None = None,
    headers: Mapping[str, str] | None = None,
    ca_file: PathLike | None = None,
    progress: Progress | None = None,
) -> Diagnosis:
    """Like `bench`, but also watch the server's host, and say where the time went and why.

    `pid` is the root of the server's process tree, if that is not what listens at `url`.
    `log` is that server's log, which shows its start-up and its settings.
    `launch` is a command that starts the server, which is stopped again afterwards.
    With `trials`, up to 20 s of short rounds after the load time what its request fields cost.
    With `prove`, it goes on to test each fix, for `time_budget` seconds; `announce` gets the news.
    """
    address = server_address(url, api_key, headers, ca_file)
    exporter = parse_address(dcgm.strip().rstrip("/").removesuffix("/metrics")) if dcgm else None
    access = Access(
        *(pid, launch, ready_timeout, deep, kernels, exporter, profile),
        profile_dir=_path(profile_dir),
        log=_path(log),
        trials=trials,
    )
    listed = ReplicaList(address, metrics, replicas)
    load, proving = load or Load(), None
    if prove or time_budget is not None:
        if listed.several:
            raise InputError("--prove restarts one server; leave it or the other replicas out")
        from stallscope.workflows.experiment.first_trial import FirstTrial

        proving = FirstTrial(address, load, access, prove, time_budget, announce)
        load = proving.load
    recording = record(
        address,
        load,
        access,
        out=_path(out),
        progress=progress,
        metrics=listed.only,
        replicas=listed if listed.several else None,
        afterwards=proving.ask_for_answers if proving else None,
    )
    analysis, manifest = _examine(recording.path)
    result = _with_recording(_diagnose(analysis, recording.path), recording, manifest)
    if result.remedies or proving:
        from stallscope.workflows.experiment.remedy_plans import DiagnosedSetup, with_plans

        command, secrets = tuple(launch or ()), frozenset(secrets_of(address))
        direct = listed.only.full_url if listed.only else None
        setup = DiagnosedSetup(address.full_url, command, load, direct, ready_timeout, secrets)
        result = with_plans(result, setup, recording.path)
        result = proving.prove(result, setup, recording.path) if proving else result
    return _with_page(result, analysis, recording.path) if html else result


def analyse(
    run: PathLike, *, out: PathLike | None = None, html: bool = True
) -> Diagnosis | TraceDiagnosis | Experiment | Tuning | Prediction:
    """Analyse a stored run again. The page goes into the directory `out`, by default the run."""
    path, page_directory = Path(run), Path(out or run) if html else None
    command = command_of(path)
    if command == EXPERIMENT_COMMAND:
        from stallscope.workflows.experiment.api import analyse_experiment

        return analyse_experiment(path, page_directory)
    if command == BISECT_COMMAND:
        raise InputError(f"{path} has its page from `bisect`; name one of the runs in its folders")
    if command == TUNE_COMMAND:
        from stallscope.workflows.tuning.api import analyse_tuning

        return analyse_tuning(path, page_directory)
    if command == PREDICT_COMMAND:
        from stallscope.workflows.stored_prediction import analyse_prediction

        return analyse_prediction(path, page_directory)
    if command == TRACE_COMMAND:
        return analyse_trace(path, page_directory)
    if command == EXPLAIN_COMMAND:
        from stallscope.workflows.explaining import analyse_explained

        return analyse_explained(path, page_directory)
    if command == HISTORY_COMMAND:
        from stallscope.workflows.history import analyse_history

        return analyse_history(path, page_directory)
    if command in (WATCH_COMMAND, SEGMENT_COMMAND):
        from stallscope.workflows.watch.summary import analyse_watch

        return analyse_watch(path, page_directory)
    analysis, _ = _examine(path)
    result = _diagnose(analysis, path)
    if result.remedies:
        from stallscope.workflows.experiment.remedy_plans import with_stored_plans

        result = with_stored_plans(result, path)
    if (path / PROOF_FILE).exists() or (path / PROOF_FOLDER).is_dir():
        from stallscope.workflows.experiment.proof_file import with_stored_proof

        result = with_stored_proof(result, path)
    return _with_page(result, analysis, page_directory) if page_directory else result


def _path(out: PathLike | None) -> Path | None:
    return None if out is None else Path(out)


def _examine(path: Path) -> tuple[Analysis, Manifest]:
    from stallscope.diagnosis.load.analysis import Analysis

    run = read_run(path)
    return Analysis(run, run_name(path)), run.manifest


def _with_recording(result: Result, recording: Recording, manifest: Manifest) -> Result:
    """Add what the server and the system said, which a run does not store."""
    warnings, error = result.warnings, result.error
    if recording.write_error:
        warnings += (f"Recording stopped: {recording.write_error}.",)
    if recording.failure and error:
        error = f"{error}: {recording.failure}"
        served, asked = manifest.server.models, manifest.workload.model
        if served and asked not in served:
            error += f". It has no model {asked!r}; it lists: {', '.join(served)}"
    elif recording.failure:
        warnings += (f"The first failure: {recording.failure}",)
    if recording.log:
        warnings += (f"The server's log is {recording.log}.",)
    return msgspec.structs.replace(result, warnings=warnings, error=error)


def _with_page(result: Result, analysis: Analysis, directory: Path) -> Result:
    return with_page(result, directory, analysis.run.manifest, analysis.overview())


def _diagnose(analysis: Analysis, path: Path) -> Diagnosis:
    diagnosis = analysis.diagnose()
    if not (path / PROFILE_LOAD).exists():
        return diagnosis
    from stallscope.diagnosis.load.profile import with_profile

    traced = is_trace_run(path / PROFILE_TRACE)
    trace = analyse_trace(path / PROFILE_TRACE, None) if traced else None
    return with_profile(diagnosis, read_run(path / PROFILE_LOAD), trace)
