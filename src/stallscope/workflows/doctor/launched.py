"""What needs a server that was started for it: the probe and the engine's profiler."""

import os
import shlex
from collections.abc import Iterator

from stallscope.observe import files
from stallscope.observe.gpus import Gpus, open_gpus
from stallscope.observe.listener import command_line
from stallscope.observe.probe_reader import find_spools
from stallscope.run.checkup import Check, Level
from stallscope.workflows.doctor.subject import Subject, untried

_START_UP = "start-up and log"
_STEPS = "engine steps"
_KERNELS = "kernels"
_PROFILER = "engine profiler"


def checks(subject: Subject) -> Iterator[Check]:
    launch = f"stallscope diagnose {shlex.quote(subject.url or 'URL')} -- SERVER COMMAND"
    if os.name == "posix":
        yield Check(Level.LAUNCHED, _START_UP, True, f"with --log FILE, or: {launch}")
    else:
        reason = "a server can be started only on Linux or macOS"
        unlock = "stallscope diagnose URL --log FILE"
        yield Check(Level.LAUNCHED, _START_UP, False, reason, unlock)
    yield (steps := _steps(subject, launch))
    yield _kernels(subject, steps)
    yield _profiler(subject)


def _steps(subject: Subject, launch: str) -> Check:
    engine, tree = subject.engine, subject.tree
    if spools := find_spools(tree.members) if tree else []:
        if all(os.access(spool.directory, os.W_OK) for spool in spools):
            return Check(Level.LAUNCHED, _STEPS, True, f"{len(spools)} process(es) have the probe")
        reason = "this user may not write to the probe's directory"
        return Check(Level.LAUNCHED, _STEPS, False, reason, subject.as_owner())
    if engine and engine.owner and not engine.plugin_group:
        return Check(Level.LAUNCHED, _STEPS, False, f"{engine.name} has no probe")
    unlock = f"{engine.advice.start_probe}: {launch}" if engine and engine.plugin_group else None
    if not (tree and subject.root):
        return Check(Level.LAUNCHED, _STEPS, None, "needs the server's process", unlock)
    if not files.opened_by(subject.root):
        reason = "the server's open files, which show the probe, are closed to this user"
        return Check(Level.LAUNCHED, _STEPS, False, reason, subject.as_owner())
    return Check(Level.LAUNCHED, _STEPS, False, "no process of the server has the probe", unlock)


def _kernels(subject: Subject, steps: Check) -> Check:
    if subject.engine and subject.engine.plugin_group and not subject.engine.kernel_windows:
        return Check(Level.LAUNCHED, _KERNELS, False, "this engine's probe records none")
    if steps.available and subject.tree and isinstance(open_gpus(subject.tree), Gpus):
        return Check(Level.LAUNCHED, _KERNELS, True, "with --kernels after")
    available = None if steps.available is None else False
    return Check(Level.LAUNCHED, _KERNELS, available, "needs the probe and an NVIDIA GPU")


def _profiler(subject: Subject) -> Check:
    if subject.engine and not subject.engine.profiler:
        return Check(Level.LAUNCHED, _PROFILER, False, "none is known for this engine")
    if not (subject.engine and subject.engine.profiler and subject.root):
        return untried(Level.LAUNCHED, _PROFILER, "the server's URL and process")
    # Its route would start it, so only the command line is asked.
    if subject.engine.profiler.folder(command_line(subject.root)):
        return Check(Level.LAUNCHED, _PROFILER, True, "with --profile")
    unlock = f"start the server with {subject.engine.profiler.enable}"
    return Check(Level.LAUNCHED, _PROFILER, False, "its command names no folder for it", unlock)
