"""Running counts of a load's requests and failures."""

from dataclasses import dataclass

from stallscope.load.wire.response import Failure

# A stage gives up after this many failures if nothing has worked yet.
_MAX_INITIAL_FAILURES = 8


@dataclass
class Tally:
    """Other threads may read it while the load runs."""

    ok: int = 0
    failed: int = 0
    timed_out: int = 0
    rate_limited: int = 0
    first_failure: Failure | None = None
    server_gone: bool = False
    # Requests were in flight together, or would have been but for a cap.
    overlapped: bool = False
    drafted: bool = False
    next_request: int = 0
    worker_lost: bool = False
    workers_ns: int = 0
    # The time of the load's successful requests together.
    request_ns: int = 0

    def gives_up(self, counted: bool) -> bool:
        """A stage with a fixed request count goes on through errors, but not through timeouts.

        A server that turns requests away may be busy with our first ones.
        """
        failures = self.timed_out if counted else self.failed - self.rate_limited
        return self.server_gone or (not self.ok and failures >= _MAX_INITIAL_FAILURES)

    def add_up(self, before: "Tally", workers: list["Tally"]) -> None:
        """Sets the counts to those from `before` a stage plus each worker's."""
        parts = [before, *workers]
        self.ok = sum(part.ok for part in parts)
        self.failed = sum(part.failed for part in parts)
        self.rate_limited = sum(part.rate_limited for part in parts)
        self.workers_ns = sum(part.workers_ns for part in parts)
        self.request_ns = sum(part.request_ns for part in parts)
        self.first_failure = next(filter(None, (part.first_failure for part in parts)), None)
        self.server_gone = any(part.server_gone for part in parts)
        self.overlapped = len(workers) > 1 or any(part.overlapped for part in parts)
        self.drafted = any(part.drafted for part in parts)
        self.next_request = max(part.next_request for part in parts)
