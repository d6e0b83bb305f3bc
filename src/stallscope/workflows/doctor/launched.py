"""What needs a server that was started for it: the probe and the engine's profiler."""

import os
import shlex
from collections.abc import Iterator

from stallscope.observe import files
from stallscope.observe.gpus import Gpus, open_gpus
from stallscope.observe.listener import command_line
from stallscope.observe.probe_reader import find_spools
from stallscope.run.checkup import Check, Level
from stallscope.units import counted
from stallscope.workflows.doctor.target import Target, untried

_START_UP = "start-up and log"
_STEPS = "engine steps"
_KERNELS = "kernels"
_PROFILER = "engine profiler"


def checks(target: Target) -> Iterator[Check]:
    launch = f"stallscope diagnose {shlex.quote(target.url or 'URL')} -- SERVER COMMAND"
    if os.name == "posix":
        yield Check(Level.LAUNCHED, _START_UP, True, f"with --log FILE, or: {launch}")
    else:
        reason = "a server can be started only on Linux or macOS"
        unlock = "stallscope diagnose URL --log FILE"
        yield Check(Level.LAUNCHED, _START_UP, False, reason, unlock)
    yield (steps := _steps(target, launch))
    yield _kernels(target, steps)
    yield _profiler(target)


def _steps(target: Target, launch: str) -> Check:
    engine, tree = target.engine, target.tree
    if spools := find_spools(tree.members) if tree else []:
        if all(os.access(spool.directory, os.W_OK) for spool in spools):
            return Check(
                Level.LAUNCHED, _STEPS, True, f"the probe is in {counted(len(spools), 'process')}"
            )
        reason = "this user may not write to the probe's directory"
        return Check(Level.LAUNCHED, _STEPS, False, reason, target.as_owner())
    if engine and engine.owner and not engine.plugin_group:
        return Check(Level.LAUNCHED, _STEPS, False, f"{engine.name} has no probe")
    unlock = f"{engine.advice.start_probe}: {launch}" if engine and engine.plugin_group else None
    if not (tree and target.root):
        return Check(Level.LAUNCHED, _STEPS, None, "needs the server's process", unlock)
    if not files.opened_by(target.root):
        reason = "this user may not list the server's open files, which show the probe"
        return Check(Level.LAUNCHED, _STEPS, False, reason, target.as_owner())
    return Check(Level.LAUNCHED, _STEPS, False, "no process of the server has the probe", unlock)


def _kernels(target: Target, steps: Check) -> Check:
    if target.engine and target.engine.plugin_group and not target.engine.kernel_windows:
        return Check(Level.LAUNCHED, _KERNELS, False, "this engine's probe records none")
    if steps.available and target.tree and isinstance(open_gpus(target.tree), Gpus):
        return Check(Level.LAUNCHED, _KERNELS, True, "with --kernels after")
    available = None if steps.available is None else False
    return Check(Level.LAUNCHED, _KERNELS, available, "needs the probe and an NVIDIA GPU")


def _profiler(target: Target) -> Check:
    if target.engine and not target.engine.profiler:
        return Check(Level.LAUNCHED, _PROFILER, False, "none is known for this engine")
    if not (target.engine and target.engine.profiler and target.root):
        return untried(Level.LAUNCHED, _PROFILER, "the server's URL and process")
    # Calling its route would start it, so only the command line is checked.
    if target.engine.profiler.folder(command_line(target.root)):
        return Check(Level.LAUNCHED, _PROFILER, True, "with --profile")
    unlock = f"start the server with {target.engine.profiler.enable}"
    return Check(Level.LAUNCHED, _PROFILER, False, "its command names no folder for it", unlock)
