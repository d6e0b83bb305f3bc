"""The server, or a gateway before it, turns requests away with HTTP 429 or 503.

Such a request loses the time until it can be sent again: what `Retry-After` says, or else a
stream's rest, or in an open loop the time until the next one was accepted. The share is of that
and the time of the requests that succeeded. Those would be no faster without the limit, so no gain
is predicted.
"""

from stallscope.causes.base.candidate import Candidate
from stallscope.causes.base.cause import Cause, Source
from stallscope.causes.base.evidence import RateLimitEvidence
from stallscope.units import duration

_QUOTA, _IN_A_STREAM = 429, 200


def detect(seen: RateLimitEvidence) -> Candidate:
    limits = seen.limits
    kinds = ", ".join(
        f"{count:,} {'by an error in the stream' if status == _IN_A_STREAM else f'HTTP {status}'}"
        for status, count in limits.statuses.items()
    )
    evidence = f"The server turned away {limits.count:,} of {limits.sent:,} requests ({kinds})"
    if limits.retry_after_s is not None:
        evidence += f", and asked for a wait of {duration(limits.retry_after_s)}"
    accepted = "It accepted none."
    if limits.most_accepted:
        accepted = (
            f"It accepted {limits.accepted_per_s:.3g} a second, and {limits.most_accepted:,} at "
            "once at most."
        )
    return Candidate(f"{evidence}. {accepted}", _advice(seen), lost_s=limits.lost_s)


def _advice(seen: RateLimitEvidence) -> str:
    if next(iter(seen.limits.statuses)) == _QUOTA:
        return "Raise the key's quota or the gateway's rate limit, or send less."
    if not seen.limits.most_accepted:
        return (
            "See whether the model is still loading, a proxy has no server to send to, or other "
            "clients fill the queue."
        )
    own = f" ({seen.advice.queue_limit})" if seen.advice.queue_limit else ""
    return (
        f"Add a replica, or send less. A higher limit on the queue{own}, or on a proxy's requests, "
        "would let them wait instead."
    )


CAUSE = Cause(
    "turned-away",
    __doc__,
    Source.LOAD,
    tested_on="vLLM and SGLang on a CPU, llama.cpp behind nginx",
    detectors=(detect,),
)
