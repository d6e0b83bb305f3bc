"""The tables of a run that spans hosts."""

from stallscope.run.tables import Row


class ClockReading(Row, frozen=True):
    """The clock of the manifest's host number `host` showed `shown_ns` between the two times."""

    table = "clock_readings"
    host: int
    asked_ns: int
    time_ns: int
    shown_ns: int


class Exchange(Row, frozen=True):
    """One poll of a request on a replica's port, from the kernel's TCP counters.

    The request's last byte arrived at `asked_ns`, and the response's latest left at `answered_ns`.
    It has `ended` once the connection is closed or carries the next request.
    """

    table = "exchanges"
    exchange: int
    time_ns: int
    asked_ns: int
    answered_ns: int
    asked_bytes: int
    round_trip_ns: int
    ended: bool


# The interval between polls of a replica's connections.
LOOK_S = 0.05
# The name of the missing signal in a part whose replica died.
ENDED_SIGNAL = "the rest of the load"
