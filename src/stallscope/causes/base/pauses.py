"""What garbage collections and compilations have in common."""

from stallscope.causes.base.candidate import Candidate
from stallscope.causes.base.evidence import LiveEvidence
from stallscope.run.probe_tables import PauseKind
from stallscope.timeline.steps.culprits import longest_pauses
from stallscope.timeline.steps.losses import PAUSES
from stallscope.units import counted

_NAMED = 3


def python_pauses(seen: LiveEvidence, kind: PauseKind, what: str, advice: str) -> Candidate | None:
    if not (seen.probed or seen.timeline.seconds[PAUSES[kind]].any()):
        return None
    pauses = longest_pauses(seen.run, kind, *seen.timeline.span_s)
    listed = "; ".join(f"{name}, {counted(n, 'time')}, {s:.2f} s" for name, n, s in pauses[:_NAMED])
    return Candidate(
        f"{what} stopped the server for {sum(s for _, _, s in pauses):.2f} s: {listed}.",
        advice,
        f"{what.lower()} took {seen.timeline.share(PAUSES[kind]):.0%} of request time",
        culprit=pauses[0][0] if pauses else None,
    )
