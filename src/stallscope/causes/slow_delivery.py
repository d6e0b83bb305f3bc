"""Tokens reach the client more slowly than the engine makes them. A proxy, the network or the API
server takes time for each chunk.

Most streams took at least 15% longer to arrive than the engine says it decoded: by its timings in
the stream, its metrics or the probe. The probe also tells the API server apart.
"""

from stallscope.causes.base.candidate import Candidate
from stallscope.causes.base.cause import Cause, Source
from stallscope.causes.base.evidence import LoadEvidence
from stallscope.timeline.state import State
from stallscope.units import duration


def detect(seen: LoadEvidence) -> Candidate | None:
    timeline = seen.timeline
    if not (share := timeline.share(State.DELIVERY)):
        return None
    requests, between = timeline.requests, "a proxy or the network"
    between += "" if seen.probed else ", or else the API server"
    lag_s = (requests.last_s - timeline.times.left_s).mean()
    return Candidate(
        f"The engine was through with a request {duration(lag_s)} before its last token arrived. "
        f"That time passed in {between}.",
        "Send the same load to the engine's own address. If that is faster, look for what the "
        "proxy does with each chunk, such as a filter, a log or a limit on its rate.",
        ruled_out_reason=f"delivering tokens took {share:.0%} of request time",
    )


CAUSE = Cause(
    "slow-delivery",
    __doc__,
    Source.LOAD,
    tested_on="llama.cpp, vLLM on a CPU",
    detectors=(detect,),
    states=(State.DELIVERY,),
)
