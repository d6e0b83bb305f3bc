"""What a cause reports of a trace."""

from dataclasses import dataclass

from stallscope.diagnosis.findings import duration
from stallscope.whatif.graph.analysis import Study
from stallscope.whatif.graph.replay import Change

NOTICEABLE_SHARE = 0.1


@dataclass(frozen=True)
class Suspect:
    """`fix` is the name of `change` among the what-ifs. Without a change, `alibi` says why.

    The real gain over 1 is expected within `doubt` times the replayed one.
    """

    cause: str
    fix: str
    change: Change
    evidence: str = ""
    advice: str = ""
    alibi: str = ""
    doubt: tuple[float, float] = (0.7, 1.2)
    culprit: str | None = None
    # The cause that cannot be fixed before this one is.
    unlocks: str | None = None
    # It is a finding if its fix takes out this share of the time.
    least_share: float = NOTICEABLE_SHARE
    # The earlier cause that is only a symptom of this one.
    explains: str | None = None


def per_step(study: Study, amount: float) -> str:
    """Of seconds that one rank spent in the whole trace."""
    steps = study.ranks[0].steps
    return duration(amount / len(steps)) + (" a step" if steps.source else "")


def how_often(study: Study, count: float) -> str:
    steps = study.ranks[0].steps
    times = count / len(steps)
    said = f"{times:,.0f} times" if times > 9 else f"{times:.2g} times"
    said = "once" if 0.95 <= times < 1.05 else said
    return said + (" a step" if steps.source else "")
