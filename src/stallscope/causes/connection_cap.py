"""Something in front of the engine lets only so many requests through at once. The rest wait
outside, while the engine's own queue is empty.

Requests reached the engine only as others ended. It takes the engine's gauges, its idle slots or
the probe to tell that from a queue for its slots. Behind a slow API server requests also enter in
turn, but there the engine goes idle between them. If a proxy listens at the URL, pass the engine's
`--pid`, and its page as `--metrics`.
"""

from collections.abc import Sequence

from stallscope.causes.base.candidate import Candidate
from stallscope.causes.base.cause import Cause, Source
from stallscope.causes.base.evidence import LoadEvidence
from stallscope.timeline.state import State
from stallscope.units import counted, duration


def detect(seen: LoadEvidence) -> Candidate | None:
    timeline, admission = seen.timeline, seen.timeline.admission
    if not admission.cap:
        return None
    waited_s = (admission.past_cap_s - admission.arrived_s)[timeline.requests.ok]
    slots = f", and runs {admission.slots.count} at a time" if admission.slots else ""
    own = f"; {seen.advice.more_connections}" if seen.advice.more_connections else ""

    def share_left(others: Sequence[Candidate]) -> float:
        replayed = seen.without(others)
        return replayed.slot_wait_s / replayed.e2e_s

    return Candidate(
        f"The engine never had more than {counted(admission.cap, 'request')}{slots}. The others "
        f"reached it only as one ended, after {duration(waited_s.mean())} on average, so they "
        "waited before it and not in its queue.",
        "Raise the limit on connections or workers in what lies before the engine (maxconn "
        f"in HAProxy, max_connections in Envoy or a gateway's HTTP pool{own}).",
        ruled_out_reason=f"waiting before the engine took {timeline.share(State.CAPPED):.0%} "
        "of request time",
        share_left=share_left,
        culprit=f"a limit of {counted(admission.cap, 'connection')}",
    )


CAUSE = Cause(
    "connection-cap",
    __doc__,
    Source.LOAD,
    tested_on="llama.cpp, vLLM on a CPU and a GPU",
    detectors=(detect,),
    states=(State.CAPPED,),
)
