"""`/proc/PID/stat`, with the field numbers of proc(5)."""

import os

import msgspec

from stallscope.run.clock import NS_PER_S


class TaskStat(msgspec.Struct, frozen=True):
    name: str
    state: str
    parent: int
    minor_faults: int
    major_faults: int
    run_ticks: int
    cpu: int
    system_ticks: int


def parse_stat(text: str) -> TaskStat | None:
    # The name is the process's own choice, and may hold spaces, brackets and line breaks.
    head, _, tail = text.rpartition(")")
    field = ["", "", "", *tail.split()]
    if len(field) < 40:
        return None
    return TaskStat(
        name=head.partition("(")[2],
        state=field[3],
        parent=int(field[4]),
        minor_faults=int(field[10]),
        major_faults=int(field[12]),
        run_ticks=int(field[14]) + int(field[15]),
        cpu=int(field[39]),
        system_ticks=int(field[15]),
    )


def ticks_to_ns(ticks: int) -> int:
    return ticks * NS_PER_S // os.sysconf("SC_CLK_TCK")
