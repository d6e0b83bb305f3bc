"""How a server is doing, in one word, and the sentences that every verdict has in common."""

from collections.abc import Mapping
from enum import StrEnum

from stallscope.diagnosis.findings import duration
from stallscope.signals.failures import Failures

# A loss without a cause that makes requests half as long again shows a slow server by itself.
SLOW_SHARE = 1 / 3

# A failure that comes sooner than this has cost its client no wait worth telling.
_LONG_WAIT_S = 1.0


class Assessment(StrEnum):
    """Finding no cause is `unknown`, unless the speed was checked and is normal."""

    FAILING = "failing"
    SLOW = "slow"
    HEALTHY = "healthy"
    UNKNOWN = "unknown"


def say_failed(kinds: Mapping[str, float], total: float) -> str:
    """Such as `9 of 10 requests failed (90%: 9 HTTP 500)`."""
    count = sum(kinds.values())
    listed = ", ".join(f"{number:,.0f} {kind}" for kind, number in kinds.items())
    share = count / max(total, count)
    percent = f"{share:.0%}" if 0.01 <= share <= 0.99 or share == 1 else f"{share:.2%}"
    return f"{count:,.0f} of {max(total, count):,.0f} requests failed ({percent}: {listed})"


def failures_sentence(failures: Failures) -> str:
    """Empty if none failed."""
    if not failures.count:
        return ""
    waited = f", after {duration(failures.waited_s)} on average"
    return (
        say_failed(failures.kinds, failures.count + failures.ok)
        + waited * (failures.waited_s >= _LONG_WAIT_S)
        + "."
    )
