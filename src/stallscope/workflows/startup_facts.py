"""What a server's log, routes and environment say of its start and its settings."""

import os
from contextlib import suppress
from pathlib import Path

import psutil
from msgspec.structs import replace

from stallscope.engines.discovery import Discovery
from stallscope.engines.logs.reading import LOGGING_ENGINES, read_log
from stallscope.engines.variables import slowing_variables
from stallscope.errors import InputError
from stallscope.observe.packages import loaded_versions
from stallscope.run.manifest import Manifest, MissingSignal
from stallscope.run.startup import LogFacts
from stallscope.workflows.instruments import Instruments

_SIGNAL = "start-up phases"


def with_settings(manifest: Manifest, found: Discovery, instruments: Instruments) -> Manifest:
    settings = list(found.engine.in_effect(instruments.arguments, found.model, found.fetch))
    settings += slowing_variables(instruments.environment)
    libraries = loaded_versions(instruments.engine_pids[:1])
    server = replace(manifest.server, in_effect=tuple(settings), libraries=libraries)
    return replace(manifest, server=server)


def with_given_log(manifest: Manifest, log: LogFacts | None) -> Manifest:
    engine = manifest.server.engine
    if log is None:
        return _unseen(manifest, "no log was given", "pass the server's --log FILE")
    if engine in LOGGING_ENGINES and log.engine != engine:
        raise InputError(f"--log is a log of {log.engine}, but the server is {engine}")
    return replace(manifest, log=log)


def with_launched_log(manifest: Manifest, path: Path, root: int | None) -> Manifest:
    try:
        log = read_log(path)
    except InputError:
        reason = "the command's output has no known line"
        return _unseen(manifest, reason, "have the server log to it at level INFO")
    return replace(manifest, log=replace(log, storage_read_bytes=_read_bytes(root)))


def _unseen(manifest: Manifest, reason: str, unlock: str) -> Manifest:
    """Nothing would unlock the log of an engine that has no reader."""
    if manifest.server.engine not in LOGGING_ENGINES:
        return manifest
    return replace(manifest, missing=(*manifest.missing, MissingSignal(_SIGNAL, reason, unlock)))


def _read_bytes(root: int | None) -> int | None:
    """None unless we started that process: before a container, it is only a proxy."""
    if root is None:
        return None
    with suppress(psutil.Error, OSError):
        process = psutil.Process(root)
        if any(parent.pid == os.getpid() for parent in process.parents()):
            tree = (process, *process.children(recursive=True))
            return sum(member.io_counters().read_bytes for member in tree)
    return None
