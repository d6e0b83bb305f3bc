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
    """A look at one request on a replica's port, by the kernel's counters of its connection.

    Its last byte came at `asked_ns`, and the latest of its answer left at `answered_ns`. It has
    `ended` once the connection is gone or carries the next one.
    """

    table = "exchanges"
    exchange: int
    time_ns: int
    asked_ns: int
    answered_ns: int
    asked_bytes: int
    round_trip_ns: int
    ended: bool


# Between two looks at a replica's connections.
LOOK_S = 0.05
# Among what a part has missed, if the replica died.
ENDED_SIGNAL = "the rest of the load"
