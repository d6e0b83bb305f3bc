"""What the checks know of the server."""

import os
import shlex
import sys
from dataclasses import dataclass

from stallscope.engines.engine import Engine
from stallscope.observe.tree import ProcessTree
from stallscope.run.checkup import Check, Level
from stallscope.run.manifest import MissingSignal


@dataclass(frozen=True)
class Target:
    """`engine` needs a URL that answered; `root` and `tree` need the process to be seen."""

    url: str | None
    given_pid: int | None
    engine: Engine | None
    root: int | None
    tree: ProcessTree | None

    def with_sudo(self, unlock: str, options: str = "") -> str:
        """It names the interpreter, since sudo has a PATH of its own."""
        pid = f" --pid {self.given_pid}" if self.given_pid else ""
        words = [sys.executable, "-m", "stallscope", "diagnose", self.url or "URL"]
        command = f"{shlex.join(words)}{pid} {options}"
        return f"{unlock}: sudo {command.strip()}" if os.geteuid() else unlock

    def as_owner(self) -> str:
        return self.with_sudo("run as the server's user, or as root with CAP_SYS_PTRACE")

    def qualified(self, check: Check) -> Check:
        """What this host allows says nothing of a server that may be on another."""
        if self.url and not self.tree:
            return Check(
                check.level, check.name, None, f"on this host: {check.detail}", check.unlock
            )
        return check


def check_from(level: Level, name: str, missing_signal: MissingSignal | None, detail: str) -> Check:
    if missing_signal:
        return Check(level, name, False, missing_signal.reason, missing_signal.unlock)
    return Check(level, name, True, detail)


def untried(level: Level, name: str, needs: str = "the server's process") -> Check:
    return Check(level, name, None, f"needs {needs}")
