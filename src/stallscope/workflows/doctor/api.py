"""The `doctor` workflow, and the checks that need only a URL."""

from collections.abc import Iterator, Mapping
from pathlib import Path

import psutil

from stallscope.engines.address import Address, parse_metrics_address
from stallscope.engines.api_keys import server_address
from stallscope.engines.discovery import Discovery, discover
from stallscope.engines.prometheus import SignalReader, pooled
from stallscope.errors import InputError, ServerError
from stallscope.observe.listener import check_pid, find_server
from stallscope.observe.scraper import METRICS_SIGNAL
from stallscope.observe.tree import ProcessTree
from stallscope.run.checkup import Check, Checkup, Level
from stallscope.run.manifest import MissingSignal
from stallscope.workflows.doctor import extras, host, launched
from stallscope.workflows.doctor.target import Target, untried

_TIMEOUT_S = 5.0
_TIMING = "client timing"


def doctor(
    url: str | None = None,
    *,
    pid: int | None = None,
    metrics: str | None = None,
    api_key: str | None = None,
    headers: Mapping[str, str] | None = None,
    ca_file: Path | None = None,
) -> Checkup:
    if metrics is not None and url is None:
        raise InputError("--metrics needs the server's URL")
    address = None if url is None else server_address(url, api_key, headers, ca_file)
    direct = parse_metrics_address(metrics, address) if metrics and address else None
    if pid is not None:
        check_pid(pid)
    found, timing = _contact(address, direct)
    root = _find_root(direct or address, pid)
    engine = found.engine if found else None
    seen = root if isinstance(root, int) else None
    tree = ProcessTree(seen, engine.roles if engine else {}) if seen else None
    target = Target(address.url if address else None, pid, engine, seen, tree)
    checks = (
        timing,
        _metrics(found),
        *host.checks(target, root if isinstance(root, MissingSignal) else None),
        *launched.checks(target),
        *_deep(target),
        *extras.checks(),
    )
    return Checkup(target.url, seen, checks)


def _contact(address: Address | None, metrics: Address | None) -> tuple[Discovery | None, Check]:
    if address is None:
        unlock = "stallscope doctor http://127.0.0.1:8000"
        return None, Check(Level.URL, _TIMING, None, "no URL was given", unlock)
    try:
        found = discover(address, None, _TIMEOUT_S, metrics)
    except ServerError as error:
        return None, Check(Level.URL, _TIMING, False, str(error))
    engine = " ".join(filter(None, (found.engine.name, found.server.version)))
    return found, Check(Level.URL, _TIMING, True, f"the server lists {found.model} ({engine})")


def _metrics(found: Discovery | None) -> Check:
    if found is None:
        return untried(Level.URL, METRICS_SIGNAL, "a server that answers")
    page = found.fetch("/metrics") if found.engine.metrics else None
    if values := pooled(SignalReader(found.engine.metrics).totals(page)) if page else None:
        return Check(Level.URL, METRICS_SIGNAL, True, f"/metrics has {len(values)} known series")
    reason = "/metrics has none of the engine's series" if page else "/metrics is not served"
    reason = reason if found.engine.metrics else "none are known for this engine"
    return Check(Level.URL, METRICS_SIGNAL, False, reason, found.engine.advice.enable_metrics)


def _find_root(address: Address | None, pid: int | None) -> int | MissingSignal | None:
    if address:
        return find_server(address, pid)
    return pid if psutil.LINUX else None


def _deep(target: Target) -> Iterator[Check]:
    if psutil.LINUX:
        from stallscope.workflows.doctor import deep

        yield from deep.checks(target)
    else:
        yield host.off_linux(Level.DEEP, "CUDA calls, scheduler switches and stacks")
