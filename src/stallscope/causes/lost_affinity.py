"""The router sends the turns of a conversation to different replicas, so each prefills a history
that another has in its prefix cache.

It needs a load with several turns, and is a finding from 3% of request time, since all of it delays
the first token. Where each request's replica is known, the moves must account for half of the
misses. Otherwise the caches must be on, and too large to have evicted a history between two turns.
The prediction is for a router that keeps the replicas as evenly loaded as now.
"""

from stallscope.causes.base.candidate import LEAST_SHARE, Candidate
from stallscope.causes.base.cause import Cause, Source
from stallscope.causes.base.evidence import AffinityEvidence
from stallscope.timeline.state import State
from stallscope.whatif.scenario import Scenario


def detect(seen: AffinityEvidence) -> Candidate:
    found = seen.affinity
    how = f"{found.moved} of {found.later_turns} later turns went to another replica"
    if found.moved is None:
        how = "Later turns missed caches that had room for them, so they went to other replicas"
    evidence = (
        f"{how} than the turn before. The prefix caches held {found.hit_share:.0%} of the prompt "
        f"tokens, and could have held {found.sticky_share:.0%}."
    )
    return Candidate(
        evidence,
        "Keep a conversation on one replica: route by a session header (hash in nginx) or by "
        "prefix (cache_aware in SGLang's gateway, prefixaware in production-stack), or share the "
        "KV cache. If the router goes by a header that your clients send, this load lacks it.",
        ruled_out_reason=f"the moves cost {seen.lost_s / seen.total_s:.0%} of request time",
        culprit="the router",
        warning=evidence,
        uncertainty=lambda gain: gain.within(0.3, 1.5),
        least_share=LEAST_SHARE,
        lost_s=seen.lost_s,
        scenario=Scenario(frozenset({State.PREFIX_MISS})),
    )


CAUSE = Cause(
    "lost-affinity",
    __doc__,
    Source.REPLICAS,
    tested_on="llama.cpp and vLLM on a CPU, behind nginx",
    detectors=(detect,),
)
