"""The router sends one replica more than its share. Requests queue there, while other replicas have
room.

It got more requests than chance explains, and even shares would gain a tenth or more. A slow
replica also holds more of the requests in flight, but is not sent more. A replica of the same model
that is not meant to serve this URL looks like one that the router neglects.
"""

from stallscope.causes.base.candidate import NOTICEABLE_SHARE, Candidate
from stallscope.causes.base.cause import Cause, Source
from stallscope.causes.base.evidence import RouterEvidence
from stallscope.units import counted
from stallscope.whatif.gains import saved_s
from stallscope.whatif.scenario import Scenario


def detect(seen: RouterEvidence) -> Candidate:
    counts, busiest = seen.routing.requests, seen.routing.overloaded
    spread = (
        f"each replica got {counts.min():.0f} to {counts.max():.0f} of {counts.sum():.0f} requests"
    )
    if busiest is None:
        by_load = ", and the router gave more to those that were free" * seen.routing.follows_load
        return Candidate(ruled_out_reason=spread + by_load)
    sent = f"{counts[busiest] / counts.sum():.0%} of the requests"
    if (speedup := seen.speedup_if_even()) < 1 + NOTICEABLE_SHARE:
        return Candidate(
            ruled_out_reason=f"{spread}, but even shares would gain nothing at this load",
            warning=f"{seen.replicas[busiest]} got {sent}. This load does not fill it.",
        )
    evidence = f"The router sent it {sent}, where an even share is {1 / len(counts):.0%}."
    if (slowness := seen.step_slowness[busiest]) is not None:
        evidence += f" For the same batch its steps take {slowness:.1f} times the usual."
    if idle := [name for name, count in zip(seen.replicas, counts, strict=True) if not count]:
        evidence += (
            f" {counted(len(idle), 'replica')} of the model got none, such as {idle[0]}; the "
            "prediction holds if they are meant to serve this URL, and are as fast."
        )
    return Candidate(
        evidence,
        "Check the router's weights and health checks. If it routes by the client's address or a "
        "session (ip_hash in nginx), this load counts as few clients; else route by requests in "
        "flight (least_conn).",
        culprit="the router",
        uncertainty=lambda gain: gain.widened(1.25),
        least_share=0.0,
        lost_s=saved_s(seen.total_s, speedup),
        scenario=Scenario(even_routing=True),
    )


CAUSE = Cause(
    "uneven-routing",
    __doc__,
    Source.REPLICAS,
    tested_on="llama.cpp and vLLM on a CPU, behind nginx",
    detectors=(detect,),
)
