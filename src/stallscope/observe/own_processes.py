"""The CPU time of stallscope's other processes on this host, so that it is not blamed on others."""

import os

from stallscope.observe import files
from stallscope.observe.procstat import parse_stat, ticks_to_ns


class OwnProcesses:
    """The processes whose names start with one of `names` now, and the pid `also`."""

    def __init__(self, names: tuple[str, ...], also: int | None) -> None:
        self._ticks = {
            pid: 0
            for pid in files.numbered_entries("/proc")
            if pid != os.getpid() and (pid == also or files.process_name(pid).startswith(names))
        }

    def run_ns(self) -> int:
        for pid in self._ticks:
            if stat := parse_stat(files.read(f"/proc/{pid}/stat")):
                self._ticks[pid] = stat.run_ticks
        return ticks_to_ns(sum(self._ticks.values()))
