"""What is watched: a server, which may come back as another process, or a job, which ends."""

from contextlib import suppress
from dataclasses import dataclass, replace

import psutil

from stallscope.engines.address import NOWHERE, Address
from stallscope.engines.catalogue import OTHER, ROUTERS, WITH_METRICS
from stallscope.engines.discovery import Discovery, discover
from stallscope.engines.engine import Engine
from stallscope.engines.routers import NAME_THE_REPLICAS
from stallscope.engines.settings import with_command_line
from stallscope.errors import InputError, ServerError
from stallscope.observe.listener import check_pid, command_line, find_server
from stallscope.run.manifest import MissingSignal, Server
from stallscope.workflows.instruments import Access, Instruments

# A batch job may embed an engine, whose processes then have the usual names.
_JOB = replace(OTHER, roles={name: role for e in WITH_METRICS for name, role in e.roles.items()})
_NOT_FOR_A_WATCH = ", or name the model with --model"


@dataclass(frozen=True)
class Target:
    """One process lifetime. `direct` is the engine's own address, and None for a job."""

    direct: Address | None
    engine: Engine
    server: Server
    root: psutil.Process | None
    # What listens at `direct` is known not to be the engine.
    proxied: bool = False

    def has_exited(self) -> bool:
        return self.root is not None and not _alive(self.root)

    def instruments(self, *, on_host: bool = True) -> Instruments:
        access = Access(
            pid=self.root.pid if self.root else None, stacks=False, proxied=self.proxied
        )
        return Instruments(
            self.direct or NOWHERE, self.engine, access if on_host else None, lambda: 0
        )


class TargetFinder:
    def __init__(self, address: Address | None, metrics: Address | None, pid: int | None) -> None:
        if address is None and pid is None:
            raise InputError("watch needs a server's URL, or the --pid of a job")
        if address is None and not psutil.LINUX:
            raise InputError("a job can be watched only on Linux")
        if pid is not None:
            check_pid(pid)
        self._address, self._metrics = address, metrics
        self._named = _process(pid)
        self._command = command_line(pid) if pid else []
        if pid is not None and not (self._named and _alive(self._named)):
            raise InputError(f"--pid {pid}: that process has ended")

    def find(self, timeout_s: float) -> Target:
        """Raises ServerError while the server does not answer."""
        if self._address is None:
            return Target(None, _JOB, Server("", _JOB.name, models=self._job_name()), self._named)
        try:
            found = discover(self._address, None, timeout_s, self._metrics)
        except ServerError as error:
            raise ServerError(str(error).removesuffix(_NOT_FOR_A_WATCH)) from error
        if found.server.engine in ROUTERS and not self._named:
            raise InputError(f"this is a router ({found.server.engine}); {NAME_THE_REPLICAS}")
        direct = self._metrics or self._address
        if self._named and not _alive(self._named):
            self._named = self._successor() or self._named
        named = self._named.pid if self._named and _alive(self._named) else None
        return target_at(direct, found, named)

    def _job_name(self) -> tuple[str, ...]:
        with suppress(psutil.Error):
            if self._named:
                name = self._named.name().encode(errors="replace").decode()
                return (f"{name} (pid {self._named.pid})",)
        return ()

    def _successor(self) -> psutil.Process | None:
        """The one process tree that was started later with the same command, if there is one."""
        alike = {pid for pid in psutil.pids() if self._command == command_line(pid) != []}
        with suppress(psutil.Error):
            born_s = self._named.create_time() if self._named else 0.0
            roots = [
                process
                for process in map(psutil.Process, alike)
                if process.ppid() not in alike and process.create_time() > born_s
            ]
            return roots[0] if len(roots) == 1 else None
        return None


def target_at(direct: Address, found: Discovery, named: int | None = None) -> Target:
    pid = find_server(direct, named)
    root = None if isinstance(pid, MissingSignal) else _process(pid)
    arguments = command_line(root.pid) if root else []
    server = with_command_line(found.server, found.engine, arguments)
    return Target(direct, found.engine, server, root)


def _process(pid: int | None) -> psutil.Process | None:
    try:
        return psutil.Process(pid) if pid else None
    except psutil.Error:
        return None


def _alive(process: psutil.Process) -> bool:
    """psutil also compares the start time, so a reused pid does not pass."""
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False
