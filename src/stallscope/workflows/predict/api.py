"""`predict`: records or reads a run, fits it, and answers what was asked."""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from msgspec import structs

from stallscope.diagnosis.prediction.basis import Basis
from stallscope.diagnosis.prediction.results import Check, Prediction
from stallscope.engines.api_keys import secrets_of, server_address
from stallscope.engines.replica_list import ReplicaList
from stallscope.errors import InputError, ServerError
from stallscope.load.checks import check_number
from stallscope.load.options import Load, PathLike, listed
from stallscope.load.plan import plan_load
from stallscope.run.prediction import (
    CHECK_RUN,
    FIT_RUN,
    PREDICT_COMMAND,
)
from stallscope.run.stored import command_of
from stallscope.run.writer import check_unused, new_run_path
from stallscope.whatif.serving import Routing
from stallscope.workflows.api import bench
from stallscope.workflows.instruments import Access
from stallscope.workflows.load_runner import Progress
from stallscope.workflows.pages import run_name, with_page
from stallscope.workflows.predict import checking
from stallscope.workflows.predict.answer import answer
from stallscope.workflows.predict.command import changed_command
from stallscope.workflows.recording import record
from stallscope.workflows.simulated.setup import Changes, prepare, read_basis
from stallscope.workflows.simulated.traffic import as_load, check_simulated
from stallscope.workflows.stored_prediction import analyse_prediction, store_prediction

FIT_DURATION_S = 60.0

_LEAST_FIT_S, _MOST_FIT_S = 2, 3600
_URL = re.compile(r"[A-Za-z][\w+.-]*://|(\[[^]]+]|[\w.-]+):\d+(/|$)")


def predict(
    source: PathLike,
    load: Load | Mapping[str, Any] | None = None,
    *,
    scale: float = 1.0,
    slots: int | None = None,
    batch_tokens: int | None = None,
    kv_tokens: int | None = None,
    replicas: int | None = None,
    routing: Routing | None = None,
    device: str | None = None,
    host_speed: float | None = None,
    price_per_hour: float | None = None,
    check: bool = False,
    fit_duration: float | None = None,
    pid: int | None = None,
    metrics: str | None = None,
    out: PathLike | None = None,
    html: bool = True,
    api_key: str | None = None,
    headers: Mapping[str, str] | None = None,
    ca_file: PathLike | None = None,
    progress: Progress | None = None,
    announce: Callable[[str], None] | None = None,
) -> Prediction:
    """Simulate a load on a server whose step costs are fitted to `source`: a run, or a URL.

    A URL first gets a load of `fit_duration` seconds. With `check` it then gets the predicted one.
    A `Load` is taken whole. A mapping has only those of its options that differ from the run's.
    """
    changes = Changes(
        scale, slots, batch_tokens, kv_tokens, replicas, routing, device, price_per_hour, host_speed
    )
    given, path = load if isinstance(load, Load) else as_load(load), Path(out or new_run_path())
    _check_load(given, changes, check)
    check_number("fit-duration", fit_duration, _MOST_FIT_S, low=_LEAST_FIT_S)
    check_unused(path)
    tell = announce or (lambda doing: None)
    command, secrets = tuple[str, ...](), frozenset[str]()
    if isinstance(source, str) and _URL.match(source) and not Path(source).exists():
        address, fitted_on = server_address(source, api_key, headers, ca_file), path / FIT_RUN
        recording = record(
            *(address, replace(given, warmup=None), Access(pid, trials=False)),
            out=fitted_on,
            progress=progress,
            metrics=ReplicaList(address, metrics, None).only,
            fitting_s=fit_duration or FIT_DURATION_S,
        )
        if not recording.succeeded:
            raise ServerError(f"no request succeeded: {recording.failure or recording.write_error}")
        command, secrets = recording.command, frozenset(secrets_of(address))
    else:
        for flag, value in (
            ("check", check),
            ("fit-duration", fit_duration),
            ("pid", pid),
            ("metrics", metrics),
        ):
            if value:
                raise InputError(f"--{flag} needs the server's URL in place of a run")
        fitted_on = _fitted_run(Path(source))
    tell("Simulating")
    basis = read_basis(fitted_on)
    if check:
        load = given = _to_check(basis, load, given, changes)
        changes = replace(changes, scale=1.0)
    with_change = partial(changed_command, basis, command, secrets)
    result = answer(basis, load, changes, with_change, run_name(path), run_name(fitted_on))
    store_prediction(path, result)
    if check:
        keys: dict[str, Any] = {"api_key": api_key, "headers": headers, "ca_file": ca_file}
        measured = bench(
            str(source),
            given,
            metrics=metrics,
            out=path / CHECK_RUN,
            html=False,
            progress=progress,
            **keys,
        )
        figures = tuple(checking.side_by_side(result.stages, measured.stages))
        problems = [
            f"The check: {text}" for text in filter(None, [measured.error, *measured.warnings])
        ]
        checked = Check(measured.run, measured.stages, figures)
        result = structs.replace(result, check=checked, warnings=(*result.warnings, *problems))
        store_prediction(path, result)
    return with_page(result, path) if html else result


def _check_load(load: Load, changes: Changes, check: bool) -> None:
    if load.ray is not None:
        raise InputError("--ray is for bench and diagnose; give predict their run")
    if load.find_max_rate:
        raise InputError(
            "predict gives the greatest rate with --slo alone; leave --find-max-rate out"
        )
    if check and changes.of_server:
        raise InputError("--check measures the server as it is; leave it or the changes to it out")
    check_simulated(plan_load(load, default_warmup=0))


def _fitted_run(path: Path) -> Path:
    if command_of(path) != PREDICT_COMMAND:
        return path
    return (
        path / FIT_RUN
        if (path / FIT_RUN).is_dir()
        else Path(analyse_prediction(path, None).fitted_on)
    )


def _to_check(
    basis: Basis, load: Load | Mapping[str, Any] | None, given: Load, changes: Changes
) -> Load:
    """The stages that were asked for, else the greatest rate within the objective, else a sweep."""
    predictor, wanted = prepare(basis, load, changes)
    stages, slo = wanted.plan.workload.stages, wanted.plan.workload.slo
    if stages[0].trace_speed:
        return replace(given, speed=stages[0].trace_speed)
    levels = [*dict.fromkeys(filter(None, (stage.concurrency for stage in stages)))]
    rates = [*dict.fromkeys(filter(None, (stage.rate_per_s for stage in stages)))]
    unasked = not any([*listed(given.rate), *listed(given.concurrency)])
    if slo and unasked and (most := predictor.greatest_rate(slo)):
        levels, rates = [], [float(f"{most * changes.scale:.3g}")]
    given = replace(
        given, concurrency=levels or None, rate=rates or None, ramp_to=stages[0].ramp_to_per_s
    )
    return checking.finite(given, predictor.capacity().requests_per_s)
